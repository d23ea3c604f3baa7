"""Random numbers within a block whose sequence is split."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Each gives a tensor of the shape of its first argument, or takes a size.
DRAWS = {
    *(torch.rand, torch.randn, torch.randint, torch.rand_like, torch.randn_like, torch.bernoulli, F.dropout),
    *(Tensor.bernoulli, Tensor.bernoulli_, Tensor.uniform_, Tensor.normal_, Tensor.random_),
}


class RandomNumbers:
    """Each part has its own dropout masks. All have alike what is drawn for a whole sample, as by `DropPath`."""

    def __init__(self, place: int, device: torch.device, shape: Sequence[int], dim: int) -> None:
        """`shape` is that of the hidden states, whose `dim` has the positions."""
        self._place, self._device = place, device
        self._module = _generator_module(device)
        self._samples, self._one_position = shape[1 - dim], (*shape[:dim], 1, *shape[dim + 1 :])
        self._seed = 0
        # How many draws all ranks have had alike. A checkpoint must set it back.
        self.count = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Afterwards the ranks' generators agree again."""
        self._seed = generator_digest(self._device)
        with self._seeded(f"part {self._place}"):
            own = self._module.get_rng_state()
            yield
            has_drawn = self.count or not torch.equal(own, self._module.get_rng_state())
        if has_drawn:  # or the next block would get the same seed
            torch.rand(1, device=self._device)

    @contextmanager
    def _seeded(self, purpose: str) -> Iterator[None]:
        before = self._module.get_rng_state()
        generator = torch.default_generator if self._device.type == "cpu" else self._module
        generator.manual_seed(zlib.crc32(purpose.encode(), self._seed))
        try:
            yield
        finally:
            self._module.set_rng_state(before)

    def draw(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        given = args[0] if args else kwargs.get("input")
        like = given if isinstance(given, Tensor) else function(*args, **kwargs | {"device": "meta", "generator": None})
        if like.shape != self._one_position and [size for size in like.shape if size != 1] not in ([], [self._samples]):
            return function(*args, **kwargs)
        return self._draw_alike(function, *args, **kwargs)

    @torch.compiler.disable
    def _draw_alike(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.count += 1
        with self._seeded(f"draw {self.count}"):
            return function(*args, **kwargs)


@torch.compiler.disable
def generator_digest(device: torch.device) -> int:
    return zlib.crc32(_generator_module(device).get_rng_state().numpy().data)


def _generator_module(device: torch.device) -> Any:
    return torch if device.type == "cpu" else torch.get_device_module(device)
