"""Data that costs nothing to load, for timing a model by itself."""

import operator
from collections.abc import Iterator
from itertools import repeat
from typing import Any

from torch.utils.data import Dataset

from stoke_lightning.utils.settings import checked, integer


class SampleGenerator(Dataset[Any]):
    """Repeats one object. Use it as a loader if that object is a batch, or as a dataset if it is a sample.

    Args:
        data: The batch or sample. It is not copied.
        sample_count: How many times it is repeated.
    """

    @checked
    def __init__(self, data: Any, sample_count: int) -> None:
        self.data, self.sample_count = data, integer("sample_count", sample_count, 0)

    def __len__(self) -> int:
        return self.sample_count

    def __iter__(self) -> Iterator[Any]:
        return repeat(self.data, self.sample_count)

    def __getitem__(self, index: int) -> Any:
        if not -self.sample_count <= operator.index(index) < self.sample_count:
            raise IndexError(f"There is no sample {index} among {self.sample_count}.")
        return self.data
