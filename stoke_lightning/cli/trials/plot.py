"""Speed against peak memory, for `stoke compare` and the benchmarks."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Point(NamedTuple):
    name: str
    memory: float
    value: float
    # The ends of its error bar.
    spread: tuple[float, float] | None = None


def draw(panels: Mapping[str, Sequence[Point]], label: str, on_cuda: bool, path: str | os.PathLike[str]) -> None:
    """One panel for each title. `label` says what the values are."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure((8, 5 * len(panels)), layout="constrained")
        for axes, (title, points) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True):
            for name, memory, value, spread in points:
                colour = "tab:blue" if name.startswith("stoke_") else "tab:gray"
                bar = None if spread is None else [[value - spread[0]], [spread[1] - value]]
                axes.errorbar(memory, value, bar, fmt="o", color=colour)
                axes.annotate(name, (memory, value), (5, 3), textcoords="offset points", color=colour, size=8)
            axes.set(xlabel=f"Peak {'device' if on_cuda else 'resident'} memory of a rank, MiB", ylabel=label)
            axes.set_title(title, size=8)
            axes.margins(x=0.15)
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.3)
        figure.savefig(path)
