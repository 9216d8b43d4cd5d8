"""What is public stays for good, so each public name is listed here."""

import jax.numpy as jnp

import lowtide
import lowtide.jax
import lowtide.policies


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_modules_show_only_what_they_list():
    assert public(lowtide) - {"jax", "policies", "torch"} == {"BudgetError"}
    for module in (lowtide.jax, lowtide.policies):
        assert public(module) == set(module.__all__)


def test_budgeted_functions_show_only_what_the_manual_lists():
    assert public(lowtide.jax.jit(jnp.sin, budget=1)) == {"clear_cache", "eval_shape", "lower", "report", "trace"}
    assert public(lowtide.jax.value_and_grad(jnp.sin, budget=1)) == {"report"}
