"""Races lowtide against its peers on each workload, and writes the figures as JSON for peers_plot.py.

The peers warm up first. lowtide then gets the peak of each tuned eager peer as its budget, so that the two meet at
equal memory, and the lowest of them once more with offload_dir. Workloads that the file has already are replaced.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from race import paired_ratio, race, start

EAGER = ["plain", "selective", "checkpoint"]
TUNED = [f"{name}+malloc" for name in EAGER]
COMPILED = [f"compile={share}+malloc" for share in ("1.0", "0.5", "0.1")]


def measure(workload: str, rounds: int, folder: Path) -> list[dict]:
    peers = start(workload, [*EAGER, *TUNED, "plain+hoard"], folder, 1) + start(workload, COMPILED, folder, 1)
    budgets = [math.floor(peer.ask("report")["growth"]) for peer in peers if peer.name in TUNED]
    names = [*(f"growth={budget}" for budget in budgets), f"growth={min(budgets)}+disk"]
    ours = start(workload, list(dict.fromkeys(names)), folder, 1)
    race(peers + ours, rounds)

    rows = []
    for worker in peers + ours:
        report = worker.ask("report")
        row = {"name": worker.name, "growth_mib": report["growth"], "seconds": statistics.median(worker.times)}
        row |= {"first_seconds": report["first_s"], "to_plain": paired_ratio(worker.times, peers[0].times)}
        # Its rival is the roomiest run of lowtide that has no disk and takes no more memory.
        within = [run for run in ours if "disk" not in run.name and run.ask("report")["growth"] <= report["growth"]]
        if worker in peers and within:
            rival = max(within, key=lambda run: run.ask("report")["growth"])
            row |= {"rival": rival.name, "rival_ratio": paired_ratio(rival.times, worker.times)}
        rows.append(row)
    for worker in peers + ours:
        worker.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["e8", "e35", "gpt2", "vit", "resnet50"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--offload-dir", type=Path, default=Path("build"))
    parser.add_argument("--output", type=Path, default=Path("build/peers.json"))
    options = parser.parse_args()
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    for workload in options.workloads:
        results[workload] = {"rounds": options.rounds, "rows": measure(workload, options.rounds, options.offload_dir)}
        options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
