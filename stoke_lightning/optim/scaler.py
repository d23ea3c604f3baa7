"""Loss scaling for fp16. The state stays on the device, so no method but `state_dict` and `get_scale` waits for it."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from stoke_lightning.distributed.ranks import Ranks
from stoke_lightning.utils.devices import by_device_and_type


@dataclass
class _Scale:
    value: Tensor
    clean_steps: Tensor
    # Overflows that left the scale alone since it last grew.
    forgiven: Tensor


@dataclass
class LossScaler:
    """A dynamic or static loss scale, or one for each loss.

    `torch.amp.GradScaler` does not serve here: it refuses fp16 gradients, lets ranks with sharded gradients disagree on
    an overflow, and has no bounds.
    """

    init_scale: float = 2.0**16
    dynamic: bool = True
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    min_scale: float | None = None
    max_scale: float | None = None
    per_loss: bool = False
    # The scale backs off from this overflow on, counted from its last growth.
    hysteresis: int = 1

    _device: torch.device = field(default=torch.device("cpu"), init=False)
    _scales: list[_Scale] = field(default_factory=list, init=False)
    _current: int = field(default=0, init=False)
    # For each loss since the last update, whether its backward brought the overflow.
    _blame: dict[int, Tensor] = field(default_factory=dict, init=False)

    @property
    def scale(self) -> Tensor:
        """The scale that gradients carry now."""
        while len(self._scales) <= self._current:
            self._scales.append(self._new_scale(self.init_scale, 0))
        return self._scales[self._current].value

    @property
    def scales(self) -> list[Tensor]:
        """The scale of each loss so far."""
        return [scale.value.clone() for scale in self._scales]

    def get_scale(self) -> float:
        return float(self.scale)

    def to(self, device: torch.device) -> None:
        self._device = device
        # Copies, as spawned ranks get CPU tensors in memory that they all share.
        self._scales = [_Scale(*(t.to(device).clone() for t in vars(scale).values())) for scale in self._scales]
        self._current, self._blame = 0, {}

    def switch(self, loss_index: int) -> Tensor:
        """Take up the scale of another loss. Returns the factor that brings existing gradients to it."""
        before = self.scale
        self._current = loss_index
        return self.scale / before

    def blame(self, overflowed: Tensor) -> None:
        """Record whether the current loss made gradients overflow that were finite before."""
        self._blame[self._current] = torch.maximum(overflowed, self._blame.get(self._current, overflowed))

    def check(self, grads: list[Tensor], unscale: bool = False) -> Tensor:
        """1.0 if a gradient on this rank is not finite, else 0.0."""
        groups = by_device_and_type(torch.view_as_real(grad) if grad.is_complex() else grad for grad in grads)
        devices = dict.fromkeys(device for device, _ in groups) or [self._device]
        found = {device: torch.zeros((), dtype=torch.float32, device=device) for device in devices}
        factor = self.scale.reciprocal() if unscale else None
        for (device, _), group in groups.items():
            near = torch.ones_like(found[device]) if factor is None else factor.to(device)
            torch._amp_foreach_non_finite_check_and_unscale_(group, found[device], near)
        return reduce(torch.maximum, [flag.to(self._device) for flag in found.values()])

    def update(self, overflow: Tensor, ranks: Ranks) -> Tensor:
        """Adapt the scale after a step. Returns the factor that brings gradients that are still scaled to it."""
        before = self.scale.clone()
        if self.dynamic:
            for index, overflowed in self._verdicts(overflow, ranks).items():
                scale = self._scales[index]
                earlier = scale.value.clone() if self.hysteresis > 1 else None
                torch._amp_update_scale_(
                    scale.value,
                    scale.clean_steps,
                    overflowed,
                    self.growth_factor,
                    self.backoff_factor,
                    self.growth_interval,
                )
                if earlier is not None:
                    forgive = (overflowed > 0) & (scale.forgiven < self.hysteresis - 1)
                    scale.forgiven = (scale.forgiven + forgive) * (scale.value <= earlier)
                    scale.value.copy_(torch.where(forgive, earlier, scale.value))
                self._bound(scale.value)
        self._blame = {}
        return self.scale / before

    def back_off(self, overflow: Tensor) -> Tensor:
        """As `update`, for gradients that were checked but not stepped on, which are no reason to grow."""
        before = self.scale.clone()
        if self.dynamic:
            self._bound(self.scale.mul_(torch.where(overflow > 0, self.backoff_factor, 1.0)))
            self._scales[self._current].clean_steps.mul_(overflow == 0)
        return self.scale / before

    def _verdicts(self, overflow: Tensor, ranks: Ranks) -> dict[int, Tensor]:
        if len(self._blame) < 2:
            return {self._current: overflow}
        blame = ranks.all_reduce(torch.stack(list(self._blame.values())), "max")
        unexplained = overflow * (1 - blame.max())
        return dict(zip(self._blame, torch.maximum(blame, unexplained), strict=True))

    def _bound(self, value: Tensor) -> Tensor:
        # At zero, unscaling would turn gradients that passed the check into NaN.
        return value.clamp_(self.min_scale or torch.finfo(torch.float32).tiny, self.max_scale)

    def _new_scale(self, value: float, clean_steps: int, forgiven: int = 0) -> _Scale:
        return _Scale(
            self._bound(torch.full((), value, dtype=torch.float32, device=self._device)),
            torch.full((), clean_steps, dtype=torch.int32, device=self._device),
            torch.full((), forgiven, dtype=torch.int32, device=self._device),
        )

    def state_dict(self) -> list[dict[str, Any]]:
        """One entry for each loss. A static scale is a setting, so it has none."""
        return [
            {"scale": float(s.value), "clean_steps": int(s.clean_steps)}
            | ({"forgiven": int(s.forgiven)} if self.hysteresis > 1 else {})
            for s in self._scales
            if self.dynamic
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        if self.dynamic and state:
            # torch grows the scale when the count equals the interval, which may be shorter than in the saved run.
            most = self.growth_interval - 1
            entries = state if self.per_loss else state[:1]
            self._scales = [
                self._new_scale(entry["scale"], min(entry["clean_steps"], most), entry.get("forgiven", 0))
                for entry in entries
            ]
