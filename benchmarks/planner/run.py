"""Runs `lowtide plan` on published and generated graphs, and prints a Markdown table.

python benchmarks/planner/run.py published FOLDER    # graph files and published.csv
python benchmarks/planner/run.py generated | transformers | scale
"""

import argparse
import csv
import json
import math
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import graphs


def lowtide(*arguments: object) -> dict[str, Any]:
    """The command's JSON, with its wall time and peak resident memory."""
    start = time.perf_counter()
    # Through `time`, since a child of this process would start with this process's peak memory.
    command = ["time", "-f", "%M", "lowtide", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode not in (0, 1):
        raise SystemExit(done.stderr)
    return json.loads(done.stdout) | {"wall": time.perf_counter() - start, "mib": int(done.stderr.split()[-1]) / 1024}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*first: str) -> None:
    names = [*first, "Overhead, %", "Lower bound, %", "Seconds", "MiB"]
    row(*names)
    row(*["---"] * len(names))


def measure(path: Path, budget: int, order: str) -> list[str]:
    result = lowtide("plan", path, "--budget", budget, "--order", order)
    over, bound = (100 * (result[key] / result["plain_seconds"] - 1) for key in ("seconds", "lower_bound_seconds"))
    miss = "" if result["fits"] else f" (no fit: {result['peak_bytes']:,} bytes)"
    return [f"{over:.2f}{miss}", f"{bound:.2f}", f"{result['wall']:.1f}", f"{result['mib']:.0f}"]


def save(graph: graphs.GraphFile, path: Path) -> int:
    """Writes the graph and returns its plain peak."""
    path.write_text(json.dumps(graph))
    return int(lowtide("plan", path, "--budget", 1 << 60)["peak_bytes"])


def published(folder: Path) -> None:
    header("Graph", "Budget, %", "Order", "Best published, %")
    with (folder / "published.csv").open(newline="") as table:
        for line in csv.DictReader(table):
            fixed = [line["checkmate_overhead_pct"], line["moccasin_overhead_pct"]]
            fixed = [text for text in fixed if text not in ("", "timeout")]
            solved = float(line["fastsa_peak_pct"]) <= float(line["budget_pct"])
            for order, peers in ("fixed", fixed), ("free", fixed + [line["fastsa_overhead_pct"]] * solved):
                if peers or order == "free":
                    cells = measure(folder / f"{line['graph']}.json", int(line["budget"]), order)
                    row(line["graph"], line["budget_pct"], order, min(peers, key=float, default="none fits"), *cells)


def generated(path: Path) -> None:
    header("Graph", "Budget, %", "Order")
    samples = {"layered, 250": graphs.layered(250, 944, 1), "layered, 1,000": graphs.layered(1000, 5875, 1)}
    for name, graph in (samples | {"ResNet-50, 350": graphs.resnet()}).items():
        peak = save(graph, path)
        for percent, order in (80, "fixed"), (80, "free"), (70, "free"):
            row(name, percent, order, *measure(path, math.ceil(peak * percent / 100), order))


def transformers(path: Path) -> None:
    header("Layers", "Plain peak, MiB", "Disk", "Budget, MiB")
    for layers, disk, budgets in (
        (6, False, (400, 200, 160)),
        (6, True, (160,)),
        (32, False, (400, 200)),
        (32, True, (200,)),
    ):
        peak = save(graphs.transformer(layers, disk=disk), path)
        for budget in budgets:
            row(
                layers,
                peak // graphs.MIB,
                "yes" if disk else "no",
                budget,
                *measure(path, budget * graphs.MIB, "fixed"),
            )


def scale(path: Path) -> None:
    header("Ops", "Order", "Disk")
    cases = [(ops, "free", False) for ops in (5000, 10_000, 20_000, 50_000)]
    for ops, order, disk in [*cases, (50_000, "fixed", False), (50_000, "fixed", True)]:
        eager = order == "fixed"
        graph = graphs.transformer(math.ceil(ops / (64 if eager else 44)), eager=eager, disk=disk)
        row(f"{len(graph['ops']):,}", order, "yes" if disk else "no", *measure(path, save(graph, path) // 2, order))


def main() -> None:
    suites = {suite.__name__: suite for suite in (published, generated, transformers, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("folder", type=Path, nargs="?")
    arguments = parser.parse_args()
    if (arguments.suite == "published") != (arguments.folder is not None):
        parser.error("give a folder for `published`, and only for that")
    with tempfile.TemporaryDirectory() as scratch:
        suites[arguments.suite](arguments.folder or Path(scratch) / "graph.json")


if __name__ == "__main__":
    main()
