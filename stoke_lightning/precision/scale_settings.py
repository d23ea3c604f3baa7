"""Checks of the loss-scale settings that AMP and APEX share under different names."""

from typing import Any

from stoke_lightning.utils.settings import number


def loss_scale_value(name: str, value: Any, also: str = "") -> float:
    return number(name, value, f"{also}a number above 0 that fits in fp32", lambda x: 2.0**-126 <= x <= 2.0**127)


def scale_bounds(least_name: str, least: Any, most_name: str, most: Any) -> tuple[float | None, float | None]:
    least = None if least is None else loss_scale_value(least_name, least)
    most = None if most is None else loss_scale_value(most_name, most)
    if least is not None and most is not None and least > most:
        raise ValueError(f"{least_name}={least} is above {most_name}={most}. Swap them, or leave one out.")
    return least, most
