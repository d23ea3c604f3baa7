import csv
import io
from contextlib import contextmanager, redirect_stdout
from pathlib import Path


def logged(log_dir, key):
    """What a CSVLogger wrote for the key, by step."""
    with open(Path(log_dir, "metrics.csv")) as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row.get(key)}


@contextmanager
def printed():
    """A list that holds the printed lines once the block ends."""
    lines = []
    with redirect_stdout(io.StringIO()) as stream:
        yield lines
    lines += stream.getvalue().splitlines()
