"""Times ESM-2 650M and a Llama-style model of 1B parameters on a GPU, in bfloat16 with random weights.

The contenders take turns in one process. Each turn starts from an empty cache, warms up, and times a few steps; a row
gives the peak of reserved bytes over all its steps and the median of its paired ratios. A step is a forward and a
backward pass, into gradients that exist already.
"""

import argparse
import contextlib
import functools
import gc
import inspect
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
import transformers

import lowtide.torch
from lowtide.torch._runtime import runtime

GIB = 2**30
Contender = Callable[[], contextlib.AbstractContextManager[object]]


def esm() -> tuple[torch.nn.Module, torch.Tensor]:
    config = transformers.EsmConfig(
        vocab_size=33,
        pad_token_id=1,
        mask_token_id=32,
        hidden_size=1280,
        num_hidden_layers=33,
        num_attention_heads=20,
        intermediate_size=5120,
        position_embedding_type="rotary",
        token_dropout=True,
        emb_layer_norm_before=False,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return transformers.EsmForMaskedLM(config), torch.randint(4, 24, (8, 1024))


def llama() -> tuple[torch.nn.Module, torch.Tensor]:
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        num_hidden_layers=22,
        num_attention_heads=32,
        num_key_value_heads=4,
        intermediate_size=5632,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), torch.randint(32000, (4, 2048))


@contextlib.contextmanager
def checkpointing(model: torch.nn.Module, **options: bool) -> Iterator[None]:
    model.gradient_checkpointing_enable(**options)
    yield
    model.gradient_checkpointing_disable()


@contextlib.contextmanager
def budgeted(model: torch.nn.Module, budget: int | str) -> Iterator[None]:
    attached = lowtide.torch.attach(model, budget)
    try:
        yield
    finally:
        attached.remove()


def can_offload(model: torch.nn.Module) -> bool:
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    return "offload" in inspect.signature(enable).parameters


def take_turn(contender: Contender, step: Callable[[], None], warm_up: int, steps: int) -> tuple[float, int]:
    """The seconds of a step, and the peak of reserved bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with contender():
        for _ in range(warm_up):
            step()
            runtime().await_plan()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps, torch.cuda.max_memory_reserved()


def compare(make: Callable[[], tuple[torch.nn.Module, torch.Tensor]], options: argparse.Namespace) -> None:
    with torch.device("cuda"):
        model, tokens = make()
    model.to(torch.bfloat16).train()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()

    turn = functools.partial(take_turn, step=step, warm_up=options.warm_up, steps=options.steps)
    _, checkpoint_bytes = turn(lambda: checkpointing(model))
    rows: dict[str, tuple[Contender, str]] = {
        "plain": (contextlib.nullcontext, "plain"),
        "checkpointing": (lambda: checkpointing(model), "plain"),
        "checkpointing, offload=True": (lambda: checkpointing(model, offload=True), "plain"),
        "save_on_cpu": (lambda: torch.autograd.graph.save_on_cpu(pin_memory=True), "plain"),
        "lowtide, ample budget": (lambda: budgeted(model, "auto"), "plain"),
        "lowtide, checkpointing's memory": (lambda: budgeted(model, checkpoint_bytes), "checkpointing"),
    }
    if not can_offload(model):
        print(f"transformers {transformers.__version__} has no offload=True, so that row is left out.")
        del rows["checkpointing, offload=True"]
    turns: dict[str, list[tuple[float, int]]] = {name: [] for name in rows}
    refused: dict[str, str] = {}
    for number in range(options.rounds):
        for name in rows if number % 2 else reversed(rows):
            try:
                turns[name].append(turn(rows[name][0]))
            except lowtide.BudgetError as error:
                refused[name] = str(error)

    print(f"\n| {make.__name__} | Reserved, GiB | Step, s | Ratio (range) | To |\n" + "|---" * 5 + "|")
    for name, (_, baseline) in rows.items():
        if name in refused:
            print(f"| {name} | {refused[name]!r} | | | |")
            continue
        seconds, peaks = zip(*turns[name], strict=True)
        ratios = [own / base for own, (base, _) in zip(seconds, turns[baseline], strict=True)]
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"| {name} | {max(peaks) / GIB:.2f} | {statistics.median(seconds):.3f} | {ratio} | {baseline} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=6, help="steps that count for memory but not for time")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU, and torch finds none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for make in (esm, llama):
        compare(make, options)


if __name__ == "__main__":
    main()
