"""What the commands print."""

from collections.abc import Iterable, Sequence


def printable(value: object) -> str:
    """Escape control characters: a name from a file may hold line breaks and terminal escape codes."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)
