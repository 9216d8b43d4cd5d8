"""Races lowtide against its peers on each workload, and writes the figures as JSON for peers_plot.py.

The peers warm up first. lowtide then gets their peaks as its budgets, so that the two meet at equal memory. One more
run has offload_dir and a smaller budget. Workloads that the file has already are replaced.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from race import RefusedError, Worker, paired_ratio, race, start

# The processes of all contenders at once would not fit in 24 GiB.
HEATS = [
    ["plain+hoard", "compile=1.0+hoard"],
    ["plain+malloc", "compile=1.0+malloc"],
    ["selective", "selective+malloc", "compile=0.5+malloc"],
    ["checkpoint", "checkpoint+malloc", "compile=0.1+malloc"],
]
DISK_MIB = {"e8": 200, "e35": 320}  # For the others, three quarters of tuned checkpointing's.


def start_ours(workload: str, peers: list[Worker], folder: Path) -> tuple[list[Worker], list[str]]:
    """The runs of lowtide, and the names of those whose budget it has refused."""
    peaks = {peer.name: math.floor(peer.ask("report")["growth"]) for peer in peers}
    budgets: list[int] = []
    # A peak just above another shares its run. That of `plain` lies beside that of `plain+hoard`.
    for peak in sorted(peak for name, peak in peaks.items() if name != "plain"):
        if not budgets or peak > 1.1 * budgets[-1]:
            budgets.append(peak)
    names = [f"growth={budget}" for budget in budgets]
    if tuned := peaks.get("checkpoint+malloc"):
        names.append(f"growth={DISK_MIB.get(workload, tuned * 3 // 4)}+disk")
    ours, refused = [], []
    for name in names:
        try:
            ours += start(workload, [name], folder, 1)
        except RefusedError:
            refused.append(name)
    return ours, refused


def run_heat(workload: str, names: list[str], rounds: int, folder: Path) -> tuple[list[dict], list[str]]:
    """Every heat has a plain run of its own, which is its first row."""
    peers = start(workload, ["plain", *names], folder, 1)
    for peer in peers:
        if peer.name.startswith("compile"):
            peer.ask("step")  # Its memory counts from its second step.
    ours, refused = start_ours(workload, peers, folder)
    race(peers + ours, rounds, refused)
    ours = [run for run in ours if run.name not in refused]

    reports = {worker: worker.ask("report") for worker in peers + ours}
    rows = []
    for worker, report in reports.items():
        row = {"name": worker.name, "growth_mib": report["growth"], "first_seconds": report["first_s"]}
        row |= {"seconds": statistics.median(worker.times), "to_plain": paired_ratio(worker.times, peers[0].times)}
        # Its rival is the roomiest run of lowtide that has no disk and takes no more memory.
        within = [run for run in ours if "disk" not in run.name and reports[run]["growth"] <= report["growth"]]
        if worker in peers and within:
            rival = max(within, key=lambda run: reports[run]["growth"])
            row |= {"rival": rival.name, "rival_ratio": paired_ratio(rival.times, worker.times)}
        rows.append(row)
        worker.close()
    return rows, refused


def measure(workload: str, rounds: int, folder: Path) -> dict:
    rows, refused = [], []
    for names in HEATS:
        heat_rows, heat_refused = run_heat(workload, names, rounds, folder)
        rows += heat_rows[1:] if rows else heat_rows
        refused += heat_refused
    return {"rounds": rounds, "rows": rows, "refused": refused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["e8", "e35", "gpt2", "vit", "resnet50"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--offload-dir", type=Path, default=Path("build"))
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".json"))
    options = parser.parse_args()
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    for workload in options.workloads:
        results[workload] = measure(workload, options.rounds, options.offload_dir)
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
