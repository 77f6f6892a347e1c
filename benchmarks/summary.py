"""The docs' tables and plot from a GPU run: `python -m benchmarks.summary OUT PLOT.png`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.gpu import CASES, HEADLINE
from blade_opt.benchmarking.contest import Result, table


def main(folder: Path, plot: Path):
    files = {name: sorted(folder.glob(f"{name}.*.json")) for name in CASES}
    runs = {
        name: [Result(**each) for file in parts for each in json.loads(file.read_text())]
        for name, parts in files.items()
        if parts
    }
    print("| Case | blade_opt ms | Best peer | Its ms | Speed-up |\n|---|---|---|---|---|")
    speedups = {}
    for name, (ours, *others) in runs.items():
        peers = [each for each in others if each.p50 and not each.name.startswith("blade_opt")]
        if not any(each.name == "eager" for each in peers):  # too few peers for a ranking
            continue
        best = min(peers, key=lambda each: each.p50)
        speedups[name] = best.p50 / ours.p50
        print(f"| {name} | {ours.p50:.3g} | {best.name} | {best.p50:.3g} | {speedups[name]:.2f}x |")
    mean = statistics.geometric_mean(speedups[name] for name in HEADLINE if name in speedups)
    print(f"\nGeometric mean of {len(speedups.keys() & HEADLINE)} headline cases: {mean:.2f}x")
    for name, results in runs.items():
        print(f"\n### {name}\n\n{table(results)}")
    figure = Figure(figsize=(7, 0.32 * len(speedups) + 1), layout="constrained")
    axes = figure.subplots()
    colors = ["#2a6fb0" if name in HEADLINE else "#9bb8d3" for name in speedups]
    axes.bar_label(axes.barh(list(speedups), list(speedups.values()), color=colors), fmt=" %.2fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("Speed-up over the fastest peer (dark: the headline cases)")
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
