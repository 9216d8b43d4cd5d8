"""Sentences on what lowtide cannot do for a step, for warnings, errors and reports alike."""

from lowtide.jax._device import Device
from lowtide.jax._model import Model
from lowtide.jax._policy import Choices

NO_OFFLOADING = (
    "XLA's CPU backend does not move values to pinned_host, so on a CPU lowtide recomputes what the policy offloads."
)


def policy_notes(choices: Choices, model: Model, device: Device) -> list[str]:
    """Where a policy did not do what it says."""
    models = list(model.walk())
    notes = [choices.unmatched_names({name for each in models for name in each.program.names()})]
    offloaded = {var for each in models for var, place in each.chosen.items() if place == "offload"}
    if offloaded and not device.offloads:
        notes.append(NO_OFFLOADING)
    useful = {var.name for each in models for var in each.needed_backward()}
    asked = {var.name for each in models for var, place in each.chosen.items() if place != "remat" and var.name}
    if idle := sorted(asked.intersection(var.name for var in offloaded) - useful):
        notes.append(no_effect(idle))
    return list(filter(None, notes))


def no_effect(names: list[str]) -> str:
    return (
        f"Offloading {', '.join(map(repr, names))} has no effect: the backward pass of its block does not read it. "
        "To offload what one block hands to the next, name it where the next block starts."
    )


def unknown_note(primitives: set[str]) -> str:
    return (
        f"lowtide does not know what {', '.join(sorted(primitives))} does, nor its time and scratch memory: "
        "each call is kept whole and runs once."
    )
