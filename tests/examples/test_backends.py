"""The digits model from its config and each overlay. tests/xla runs the overlay of stoke_xla."""

import json
import pydoc
from functools import cache

import pytest
import yaml

from stoke_lightning import registry
from tests.support.examples import EXAMPLES, assert_learnt_the_same, fit_digits

OVERLAYS = {path.stem: path for path in sorted(EXAMPLES.glob("backends/*.yaml"))}
PRECISIONS = registry.PRECISIONS | registry.LIGHTNING_PRECISIONS


def precision_in(path):
    given = yaml.safe_load(path.read_text())["trainer"]["precision"]
    return given if isinstance(given, str) else pydoc.locate(given["class_path"])(**given["init_args"]).name


def test_the_configs_have_every_name():
    """The digits model has no layer large enough for fp8."""
    assert {f"stoke_{overlay}" for overlay in OVERLAYS} == set(registry.STRATEGIES)
    assert set(map(precision_in, [EXAMPLES / "digits.yaml", *OVERLAYS.values()])) == set(PRECISIONS) - {"stoke_fp8"}


@pytest.fixture(scope="module")
def in_fp64(tmp_path_factory):
    return cache(lambda *flags: fit_digits(tmp_path_factory.mktemp("fp64"), "single", *flags))


@pytest.mark.filterwarnings("ignore:The config's optimizer replaces")
@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if name != "xla"])
def test_each_overlay_has_the_losses_of_one_device(ranks, in_fp64, overlay, tmp_path):
    if overlay == "single":
        seen = in_fp64()
    else:
        seen = ranks(1 if overlay in ("dp", "pipe") else 2)(fit_digits, tmp_path, overlay)[0]
    precision = PRECISIONS[precision_in(OVERLAYS[overlay])]().name
    assert (seen["strategy"], seen["precision"]) == (f"stoke_{overlay}", precision)
    optimizer = yaml.safe_load(OVERLAYS[overlay].read_text()).get("optimizer")
    assert_learnt_the_same(seen, in_fp64(f"--optimizer={json.dumps(optimizer)}") if optimizer else in_fp64())
