"""What an optimizer's next update will allocate."""

from typing import Any

import torch

_COPIES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "Rprop": 2, "RMSprop": 1}
_COPIES |= {"ASGD": 1, "Muon": 1, "SGD": 0}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a distributed tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def update_bytes(optimizer: torch.optim.Optimizer, *, gradients_to_come: bool) -> tuple[int, int]:
    """The bytes of its state now, and a lower bound on what the update adds to them."""
    present = sum(
        local(value).nbytes
        for state in optimizer.state.values()
        for value in state.values()
        if isinstance(value, torch.Tensor) and not value.is_sparse
    )
    growth = 0
    for group in optimizer.param_groups:
        fresh = [
            local(parameter).nbytes
            for parameter in group["params"]
            if (parameter.grad is not None or (gradients_to_come and parameter.requires_grad))
            and not optimizer.state.get(parameter)
        ]
        growth += _state_copies(optimizer, group) * sum(fresh)
    return present, growth + _temporary_bytes(optimizer)


def _state_copies(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> int:
    name = type(optimizer).__name__
    if not type(optimizer).__module__.startswith("torch.optim") or name not in _COPIES:
        return 0
    extra = ("amsgrad", "centered", *(("momentum",) if name in ("SGD", "RMSprop") else ()))
    return _COPIES[name] + sum(bool(group.get(option)) for option in extra)


def _temporary_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Adam's denominator: for all parameters at once with `foreach`, else twice over for one at a time."""
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return 0
    most = 0
    for group in optimizer.param_groups:
        sizes = [local(parameter).nbytes for parameter in group["params"] if parameter.grad is not None]
        if sizes and not group.get("fused"):
            most = max(most, sum(sizes) if group.get("foreach") else 2 * max(sizes))
    return most
