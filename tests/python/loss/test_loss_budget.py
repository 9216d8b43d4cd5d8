import pytest
import torch
from torch.nn import functional

import lowtide.torch
from support.loss import assert_near
from support.memory import MIB, peak, settle

TOKENS, V = 1024, 32768  # 128 MiB of logits.


def make():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, V))
    x, labels = torch.randn(TOKENS, 16), torch.randint(V, (TOKENS,))
    return model, lambda: functional.cross_entropy(model(x), labels).backward()


@pytest.fixture(scope="module")
def expected():
    model, step = make()
    step()
    lowtide.torch.linear_cross_entropy(torch.ones(1, 1), torch.ones(1, 1), torch.tensor([0]))  # Loads the runtime.
    return [parameter.grad for parameter in model.parameters()]


def run(growth_mib, **options):
    model, step = make()
    limit = settle() + growth_mib * MIB
    budget = lowtide.torch.attach(model, limit, **options)
    try:
        step()
    finally:
        budget.remove()
    assert peak() <= limit
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("growth_mib", [30, 100])
def test_the_slice_follows_the_budget(expected, growth_mib):
    assert_near(run(growth_mib, split_loss=True), expected)


@pytest.mark.parametrize("growth_mib", [100, 300])
def test_the_error_names_the_option_when_logits_break_the_budget(expected, growth_mib):
    with pytest.raises(lowtide.BudgetError, match=r"logits take 128 MiB.*split_loss=True"):
        run(growth_mib)


@pytest.mark.parametrize(("classes", "is_named"), [(V, True), (4, False)])
def test_estimate_names_the_option_when_logits_break_the_budget(classes, is_named):
    estimate = lowtide.torch.estimate(
        lambda: torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, classes)),
        lambda size: (torch.ones(size, 64), torch.zeros(size, dtype=torch.long)),
        lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        size=TOKENS,
        budget="1MiB",
    )
    assert ("split_loss=True" in str(estimate)) == is_named
