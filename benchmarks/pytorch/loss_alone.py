"""Times the head and loss alone, forward and backward, in turn: 2,048 tokens of width 576, a vocabulary of 49,152."""

import argparse
import functools
import time

import torch
from race import ratio_text
from torch.nn import functional

import lowtide.torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--slices", type=int, nargs="+", default=[128, 256, 512])
    options = parser.parse_args()
    torch.set_num_threads(2)
    hidden, weight = torch.randn(2048, 576, requires_grad=True), (0.02 * torch.randn(49152, 576)).requires_grad_()
    labels = torch.randint(49152, (2048,))

    losses = {"plain": lambda h, w, y: functional.cross_entropy(functional.linear(h, w), y)}
    for tokens in options.slices:
        losses[f"lowtide, {tokens}"] = functools.partial(lowtide.torch.linear_cross_entropy, slice_tokens=tokens)
    if hasattr(functional, "linear_cross_entropy"):
        chunked = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256)
        losses["torch, 256"] = functools.partial(functional.linear_cross_entropy, options=chunked)
    times: dict[str, list[float]] = {name: [] for name in losses}
    for loss in losses.values():
        loss(hidden[:8], weight, labels[:8])
    for _ in range(options.rounds):
        for name, loss in losses.items():
            start = time.perf_counter()
            torch.autograd.grad(loss(hidden, weight, labels), (hidden, weight))
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"{name:14}{min(seconds):6.2f} s at best; to plain: {ratio_text(seconds, times['plain'])}")


if __name__ == "__main__":
    main()
