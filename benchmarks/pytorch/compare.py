"""Times contenders step by step in turn, and prints the median of their paired ratios with its bootstrap interval.

Times on a shared machine swing from run to run, but neighbouring steps swing together. Write a contender as NAME, or as
NAME/BASELINE to compare it with another; worker.py lists the names.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path


class Worker:
    def __init__(self, workload: str, contender: str, folder: Path) -> None:
        self.name = contender
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), workload, contender, str(folder)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def read(self) -> dict[str, float]:
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.name} has failed.")
        return json.loads(line)

    def ask(self, request: str) -> dict[str, float]:
        print(request, file=self.process.stdin, flush=True)
        return self.read()


def ratio_text(times: list[float], baseline: list[float]) -> str:
    ratios = [time / base for time, base in zip(times, baseline, strict=True)]
    draw = random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(2000))
    return f"{statistics.median(ratios):.3f} ({medians[50]:.3f} to {medians[-51]:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("contenders", nargs="+")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--warm-up", type=int, default=2, help="steps that count for memory but not for time")
    parser.add_argument("--offload-dir", type=Path, default=Path("build"))
    options = parser.parse_args()
    options.offload_dir.mkdir(exist_ok=True)
    rows = [text.partition("/")[::2] for text in options.contenders]
    names = list(dict.fromkeys(name for row in rows for name in row if name))
    workers = [Worker(options.workload, name, options.offload_dir) for name in names]
    for worker in workers:
        worker.read()

    times: dict[str, list[float]] = {name: [] for name in names}
    for number in range(-options.warm_up, options.rounds):
        for worker in workers if number % 2 else reversed(workers):
            seconds = worker.ask("step")["seconds"]
            if number >= 0:
                times[worker.name].append(seconds)
        print(f"\rround {number + 1} of {options.rounds} ", end="", file=sys.stderr)
    reports = {worker.name: worker.ask("report") for worker in workers}

    print(
        f"\n\n| {options.workload} | Growth, MiB | Step, s | Ratio (95% interval) | To | Last step |\n"
        + "|---" * 6
        + "|"
    )
    for name, baseline in rows:
        report = reports[name]
        ratio = ratio_text(times[name], times[baseline]) if baseline else ""
        details = ", ".join(f"{key} {value:.3g}" for key, value in report.items() if value and key != "growth")
        seconds = statistics.median(times[name])
        print(f"| {name} | {report['growth']:.0f} | {seconds:.3g} | {ratio} | {baseline} | {details} |")


if __name__ == "__main__":
    main()
