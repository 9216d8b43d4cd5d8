"""Races lowtide against its peers on each workload, and writes the figures as JSON for peers_plot.py.

The peers warm up first. lowtide then gets the peak of each tuned eager peer as its budget, so that the two meet at
equal memory, and that of torch.compile where it is lower still. One more run has offload_dir and a smaller budget.
Workloads that the file has already are replaced.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

from race import RefusedError, Worker, paired_ratio, race, start

EAGER = ["plain", "selective", "checkpoint"]
TUNED = [f"{name}+malloc" for name in EAGER]
COMPILED = [f"compile={share}+malloc" for share in ("1.0", "0.5", "0.1")]
DISK_MIB = {"e8": 200, "e35": 320}  # For the others, three quarters of the lowest eager peer's.


def start_ours(workload: str, peers: list[Worker], folder: Path) -> tuple[list[Worker], list[str]]:
    """The runs of lowtide, and the names of those whose budget it has refused."""
    peaks = {peer.name: math.floor(peer.ask("report")["growth"]) for peer in peers}
    eager = [peaks[name] for name in TUNED]
    names = [f"growth={budget}" for budget in dict.fromkeys([*eager, min(peaks.values())])]
    names.append(f"growth={DISK_MIB.get(workload, min(eager) * 3 // 4)}+disk")
    ours, refused = [], []
    for name in names:
        try:
            ours += start(workload, [name], folder, 1)
        except RefusedError:
            refused.append(name)
    return ours, refused


def measure(workload: str, rounds: int, folder: Path) -> dict:
    peers = start(workload, [*EAGER, *TUNED, "plain+hoard", *COMPILED], folder, 1)
    ours, refused = start_ours(workload, peers, folder)
    race(peers + ours, rounds)

    rows = []
    for worker in peers + ours:
        report = worker.ask("report")
        row = {"name": worker.name, "growth_mib": report["growth"], "seconds": statistics.median(worker.times)}
        row |= {
            "first_seconds": report["first_s"],
            "times": worker.times,
            "to_plain": paired_ratio(worker.times, peers[0].times),
        }
        # Its rival is the roomiest run of lowtide that has no disk and takes no more memory.
        within = [run for run in ours if "disk" not in run.name and run.ask("report")["growth"] <= report["growth"]]
        if worker in peers and within:
            rival = max(within, key=lambda run: run.ask("report")["growth"])
            row |= {"rival": rival.name, "rival_ratio": paired_ratio(rival.times, worker.times)}
        rows.append(row)
    for worker in peers + ours:
        worker.close()
    return {"rounds": rounds, "rows": rows, "refused": refused}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["e8", "e35", "gpt2", "vit", "resnet50"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--offload-dir", type=Path, default=Path("build"))
    parser.add_argument("--output", type=Path, default=Path("build/peers.json"))
    options = parser.parse_args()
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    for workload in options.workloads:
        results[workload] = measure(workload, options.rounds, options.offload_dir)
        options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
