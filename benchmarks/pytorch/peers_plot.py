"""Draws time against peak memory from what peers.py has written, and prints the same as tables."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {"e8": "ESM-2 8M", "e35": "ESM-2 35M", "gpt2": "GPT-2", "vit": "ViT-S", "resnet50": "ResNet-50"}
# By the start of a contender's name: label, colour and marker.
PEERS = {
    "plain": ("plain", "#555555", "s"),
    "selective": ("selective checkpointing", "#cc79a7", "D"),
    "checkpoint": ("checkpointing", "#d55e00", "^"),
    "compile": ("torch.compile, budgets 1.0, 0.5, 0.1", "#e69f00", "v"),
}
OURS = "#0072b2"


def draw(axes: plt.Axes, title: str, rows: list[dict]) -> None:
    def points(chosen: list[dict], **style: object) -> None:
        if not chosen:
            return
        chosen = sorted(chosen, key=lambda row: row["growth_mib"])
        median, low, high = zip(*(row["to_plain"] for row in chosen), strict=True)
        memory = [row["growth_mib"] for row in chosen]
        axes.vlines(memory, low, high, color=style["color"], linewidth=0.8, alpha=0.5)
        axes.plot(memory, median, **style)

    for start, (label, color, marker) in PEERS.items():
        for tuned in (True, False):
            chosen = [row for row in rows if row["name"].startswith(start) and ("+" in row["name"]) == tuned]
            style = {"label": label} if tuned else {"markerfacecolor": "white"}
            points(chosen, color=color, marker=marker, linestyle="", **style)
    ours = [row for row in rows if row["name"].startswith("growth")]
    points([row for row in ours if "disk" not in row["name"]], color=OURS, marker="o", linewidth=2, label="lowtide")
    disk = [row for row in ours if "disk" in row["name"]]
    points(disk, color=OURS, marker="*", markersize=10, linestyle="", label="lowtide with offload_dir")
    axes.set(title=title, xlabel="peak memory growth, MiB", ylabel="step time / plain", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def print_table(title: str, rounds: int, rows: list[dict], refused: list[str]) -> None:
    print(
        f"| {title}, {rounds} rounds | Growth, MiB | Time / plain | lowtide / this, in no more memory |\n{'|---' * 4}|"
    )
    for row in rows:
        cells = [
            "{:.2f} ({:.2f} to {:.2f})".format(*row[key]) if key in row else "" for key in ("to_plain", "rival_ratio")
        ]
        note = f", {row['first_seconds']:.0f} s to compile" if row["name"].startswith("compile") else ""
        if "rival" in row:
            cells[1] += f" by `{row['rival']}`"
        if row["name"] == "plain":
            cells[0] = f"1 ({row['seconds']:.2f} s)"
        print(f"| `{row['name']}`{note} | {row['growth_mib']:,.0f} | {' | '.join(cells)} |")
    for name in refused:
        print(f"| `{name}` | `BudgetError` | | |")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, nargs="?", default=Path(__file__).with_name("peers.json"))
    parser.add_argument("--output", type=Path, default=Path("docs/peers.svg"))
    options = parser.parse_args()
    results = json.loads(options.figures.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lowtide", "font.size": 9})
    lines = len(results) // 3 + 1
    figure, grid = plt.subplots(lines, 3, figsize=(10, 2.9 * lines), layout="constrained")
    for axes, (workload, result) in zip(grid.flat, results.items(), strict=False):
        draw(axes, TITLES.get(workload, workload), result["rows"])
        print_table(TITLES.get(workload, workload), **result)
    for axes in grid.flat[len(results) :]:
        axes.axis("off")
    title = "Hollow: default malloc. Filled: tuned.\nBars: 95% intervals."
    grid.flat[-1].legend(*grid.flat[0].get_legend_handles_labels(), loc="center", frameon=False, title=title)
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
