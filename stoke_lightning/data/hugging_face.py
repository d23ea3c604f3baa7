"""What is particular to the streams of Hugging Face's `datasets`, which this package does not import."""

import sys
from collections.abc import Iterator
from typing import Any


def stream_of(loader: Any) -> Any:
    """The loader's dataset if it is such a stream, also within a rank's share, or None."""
    dataset = getattr(loader, "dataset", None)
    dataset = getattr(dataset, "unsplit_stream", dataset)
    kind = getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ())
    # Many projects have a `datasets` of their own.
    return dataset if isinstance(dataset, kind) and hasattr(dataset, "_ex_iterable") else None


def shuffle_states(loader: Any) -> list[str]:
    """The random state of each `.shuffle()`. It is fixed when that is called."""
    steps = _steps(getattr(stream_of(loader), "_ex_iterable", None))
    return [repr(step.generator.bit_generator.state) for step in steps if "BufferShuffled" in type(step).__name__]


def resumes_wrongly(loader: Any) -> bool:
    """Its state lacks the shuffle buffer's samples, and `forget_loaded_state` cannot reach a persistent worker."""
    return stream_of(loader) is not None and bool(shuffle_states(loader) or getattr(loader, "persistent_workers", 0))


def forget_loaded_state(loader: Any) -> None:
    """Have the next pass start anew. Each would start from a loaded state, until `set_epoch` changes the epoch."""
    if stream_of(loader) is not None:
        loader.dataset.load_state_dict({})


def stream_epoch(loader: Any) -> int | None:
    """What the user has given to `set_epoch`. A pass reads it at its first sample, and takes its order from it."""
    return getattr(stream_of(loader), "epoch", None)


def set_stream_epoch(loader: Any, epoch: int | None) -> None:
    if epoch is not None and (stream := stream_of(loader)) is not None:
        stream.set_epoch(epoch)


def _steps(step: Any) -> Iterator[Any]:
    if step is not None:
        yield step
        for source in (getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())):
            yield from _steps(source)
