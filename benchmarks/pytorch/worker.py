"""One contender in a process of its own. Each line on standard input makes it run a step and print what it measured.

A contender is `plain`, `pool` (plain with lowtide's page pool), `checkpoint` (transformers'), `policy=PRESET`, or
`growth=MIB`: a budget of the resident memory before the first step plus that much. `+disk` adds offload_dir,
`+rule` switches the planner off, and `+split` adds split_loss=True.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import torch
from workloads import WORKLOADS

import lowtide.torch
from lowtide.torch._runtime import runtime

MIB = 2**20


def status(field: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def prepare(model: torch.nn.Module, contender: str, resident: int, folder: str) -> lowtide.torch.Budget | None:
    head, *options = contender.split("+")
    kind, _, value = head.partition("=")
    offload_dir = folder if "disk" in options else None
    if "rule" in options:
        runtime().set_planning(False)
    if kind == "growth":
        return lowtide.torch.attach(
            model, resident + int(value) * MIB, offload_dir=offload_dir, split_loss="split" in options
        )
    if kind == "policy":
        return lowtide.torch.attach(model, policy=value, offload_dir=offload_dir)
    if kind == "pool":
        runtime().use_page_pool(True)
    elif kind == "checkpoint":
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable()
    elif kind != "plain":
        sys.exit(f"There is no contender {contender!r}.\n{__doc__}")
    return None


def main() -> None:
    workload, contender, folder = sys.argv[1:]
    torch.set_num_threads(2)
    torch.manual_seed(0)
    model, loss = WORKLOADS[workload]()
    model.train()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    resident = status("VmRSS")
    budget = prepare(model, contender, resident, folder)
    print("{}", flush=True)
    for line in sys.stdin:
        if line.strip() == "report":
            result = {"growth": (status("VmHWM") - resident) / MIB}
            if budget is not None:
                report = budget.report()
                result |= {
                    "recomputed": report.recomputed_bytes / MIB,
                    "offloaded": report.offloaded_bytes / MIB,
                    "recompute_s": report.recompute_seconds,
                    "wait_s": report.wait_seconds,
                    "predicted": report.predicted_peak_bytes and (report.predicted_peak_bytes - resident) / MIB,
                    "searches": report.searches,
                }
        else:
            start = time.perf_counter()
            loss().backward()
            result = {"seconds": time.perf_counter() - start}
            if budget is not None:
                runtime().await_plan()  # Or the search would take a core from the next contender.
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
