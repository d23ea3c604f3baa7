"""Step time against peak memory, from the JSON of compare.py: `plot.py RESULTS PICTURE`."""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(report, path):
    measured = [result for result in report["results"] if "peak_mib" in result]
    workloads = list(dict.fromkeys(result["workload"] for result in measured))
    figure = Figure((8, 5 * len(workloads)), layout="constrained")
    for axes, workload in zip(figure.subplots(len(workloads), squeeze=False).flat, workloads, strict=True):
        for result in (result for result in measured if result["workload"] == workload):
            ratio, colour = result["to_ddp"], "tab:blue" if result["name"].startswith("stoke_") else "tab:gray"
            point = result["peak_mib"], ratio["median"]
            axes.errorbar(*point, [[point[1] - ratio["low"]], [ratio["high"] - point[1]]], fmt="o", color=colour)
            axes.annotate(result["name"], point, (5, 3), textcoords="offset points", color=colour, size=8)
        memory = "device memory" if report["accelerator"] == "cuda" else "resident memory"
        axes.set(xlabel=f"Peak {memory} of a rank, MiB", ylabel="Step time, as a ratio to Lightning's ddp")
        axes.set_title(f"{workload}: {report['setup']}", size=8)
        axes.margins(x=0.15)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
