"""Step time against peak memory, from the JSON of compare.py: `plot.py RESULTS PICTURE`."""

import json
import sys
from pathlib import Path

from stoke_lightning.cli.trials import plot


def draw(report, path):
    panels = {}
    for result in (result for result in report["results"] if "peak_mib" in result):
        ratio = result["to_ddp"]
        point = plot.Point(result["name"], result["peak_mib"], ratio["median"], (ratio["low"], ratio["high"]))
        panels.setdefault(f"{result['workload']}: {report['setup']}", []).append(point)
    plot.draw(panels, "Step time, as a ratio to Lightning's ddp", report["accelerator"] == "cuda", path)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
