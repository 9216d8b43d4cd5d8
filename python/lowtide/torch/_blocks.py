"""Describes a model's module tree to the core, which finds its blocks and names its tensors."""

from collections.abc import Mapping

import torch

from lowtide import _core


def find_blocks(model: torch.nn.Module) -> list[str]:
    """The paths of the repeated blocks, for `model.get_submodule`. "" is the model itself; the list may be empty."""
    return _core.find_blocks(_tree(model))


def tensor_names(model: torch.nn.Module, names: Mapping[str, str] | None = None) -> dict[str, str]:
    """From a module's path to the name of its output. `names` maps path patterns to names, and wins over the table."""
    patterns = {} if names is None else names
    if not isinstance(patterns, Mapping) or not all(
        isinstance(text, str) for item in patterns.items() for text in item
    ):
        raise TypeError(f'names= maps module paths to tensor names, as in {{"*.ffn.up": "mlpwi"}}, but is {names!r}.')
    return _core.tensor_names(_tree(model), list(patterns.items()))


def is_sharded(module: torch.nn.Module) -> bool:
    """Whether the module is one of FSDP2's units."""
    return hasattr(type(module), "_get_fsdp_state")


def _tree(model: torch.nn.Module) -> list[tuple[str, str]]:
    return [(path, _class_name(module)) for path, module in model.named_modules()]


def _class_name(module: torch.nn.Module) -> str:
    is_container = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
    if is_container and type(module).forward is torch.nn.Module.forward:
        return "ModuleList"
    return type(module).__name__
