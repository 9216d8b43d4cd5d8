"""The caching allocator's cap on reserved bytes, which only Python and CUDA's own headers can reach."""

import torch

_fractions_before: dict[torch.device, float] = {}


def set_cap(device: torch.device, cap_bytes: int | None) -> bool:
    """Sets a cap, or with None puts back the one that there was. Returns False if this kind of device has none."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "set_per_process_memory_fraction"):
        return False
    if cap_bytes is None:
        if device in _fractions_before:
            backend.set_per_process_memory_fraction(_fractions_before.pop(device), device)
        return True
    if device.type == "cuda" and (name := backend.get_allocator_backend()) != "native":
        raise ValueError(
            f"A budget on a GPU needs torch's own caching allocator, and this process uses {name}. Take backend:{name} "
            "out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF."
        )
    before = _fractions_before.setdefault(device, backend.get_per_process_memory_fraction(device))
    # Releases of torch differ in which of the two totals they multiply the fraction by.
    total = max(backend.mem_get_info(device)[1], backend.get_device_properties(device).total_memory)
    backend.set_per_process_memory_fraction(min(cap_bytes / total, before), device)
    return True
