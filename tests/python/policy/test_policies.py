import copy
import gc
import pickle
import weakref

import pytest

from lowtide import _core, policies
from lowtide._policy import as_policy
from lowtide.policies import TensorInfo

HOST = {"offload_src": "device", "offload_dst": "pinned_host"}
VALUES = [
    policies.everything_saveable,
    policies.nothing_saveable,
    policies.dots_saveable,
    policies.dots_with_no_batch_dims_saveable,
    policies.offload_dot_with_no_batch_dims(**HOST),
    policies.save_only_these_names("a", "b"),
    policies.save_any_names_but_these("a"),
    policies.save_anything_except_these_names("a"),
    policies.save_and_offload_only_these_names(
        names_which_can_be_saved=["a"], names_which_can_be_offloaded=("b",), **HOST
    ),
    policies.save_from_both_policies(policies.dots_saveable, {"a": "offload"}),
    policies.preset("minimal"),
    policies.custom(context="offload"),
    as_policy({"a": "device"}),
]


def keep_large(tensor):
    return "device" if tensor.bytes > 100 else None


@pytest.mark.parametrize("policy", VALUES, ids=lambda policy: repr(policy)[:30])
def test_a_policy_is_a_value(policy):
    for twin in as_policy(eval(repr(policy), dict(vars(policies)))), pickle.loads(pickle.dumps(policy)):
        assert twin == policy
        assert hash(twin) == hash(policy)
    assert copy.deepcopy(policy) == policy
    assert VALUES.count(policy) == 1
    assert policy != repr(policy)


def test_no_policy_and_full_are_nothing_saveable():
    assert as_policy(None) == as_policy("full") == policies.nothing_saveable != as_policy("none")


def test_a_callable_answers_for_each_tensor():
    policy = as_policy(keep_large)
    assert [policy.place(TensorInfo(bytes=size)) for size in (1, 1000)] == [None, "device"]
    assert policy == as_policy(keep_large) != as_policy(lambda tensor: None)
    assert pickle.loads(pickle.dumps(policy)).place(TensorInfo(bytes=1000)) == "device"


def test_a_union_keeps_its_callables_alive_and_lists_them_by_id():
    policy = policies.save_from_both_policies(lambda tensor: "offload" if tensor.name else None, keep_large)
    gc.collect()
    assert policy.place(TensorInfo(name="a")) == "offload"
    assert _core.encode_policy(policy)[1][1] is keep_large


def test_a_cycle_through_a_callable_is_collected():
    class Model:
        def choose(self, tensor):
            return "device"

    model = Model()
    model.policy = as_policy(model.choose)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_the_old_name_of_a_preset_warns():
    with pytest.warns(FutureWarning, match="minimal_with_context"):
        assert policies.preset("minimal_flash") == policies.preset("minimal_with_context")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: as_policy("minimall"), ValueError, 'nearest are "minimal"'),
        (lambda: as_policy("dots_saveable"), ValueError, "values in lowtide.policies"),
        (lambda: as_policy({"a": "ofload"}), ValueError, 'entry for "a".*one of "offload"'),
        (lambda: as_policy({"a": True}), TypeError, "'a': True"),
        (lambda: as_policy(["a"]), TypeError, "a mapping or a callable"),
        (lambda: as_policy(policies.save_only_these_names), TypeError, "call it"),
        (lambda: as_policy(lambda tensor: True).place(TensorInfo("aten::mm")), TypeError, "True .* aten::mm"),
        (lambda: as_policy(lambda tensor: "keep").place(TensorInfo()), ValueError, '"device"'),
        (lambda: policies.save_only_these_names(["a"]), TypeError, "string of its own"),
        (lambda: policies.preset(None), TypeError, '"none"'),
        (
            lambda: policies.save_and_offload_only_these_names(
                names_which_can_be_saved="abc", names_which_can_be_offloaded=[], **HOST
            ),
            TypeError,
            r"write \['abc'\]",
        ),
    ],
)
def test_mistakes_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
