"""Another package adds names. It is built and installed by pip, into a folder of the test's own."""

import sys

import pytest

from tests.support import scripts
from tests.support.oracle import Recipe, snapshot, train
from tests.support.training import Model, assert_matches, make_trainer

PYPROJECT = """
[project]
name = "acme-plugins"
version = "1"

[project.entry-points."stoke_lightning.strategies"]
acme_max_norm = "acme_plugins:MaxNorm"
stoke_acme = "acme_plugins:MaxNorm"
acme_broken = "acme_missing:Strategy"
acme_wrong_kind = "acme_plugins:small_scale"

[project.entry-points."stoke_lightning.precision"]
acme_small_scale = "acme_plugins:small_scale"
"""
MODULE = """
from stoke_lightning import StokeAMPPrecision, StokeSingleStrategy

class MaxNorm(StokeSingleStrategy):
    def __init__(self):
        super().__init__(clip_norm_type="inf")

def small_scale():
    return StokeAMPPrecision(static_scale=64)
"""


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    (source / "pyproject.toml").write_text(PYPROJECT)
    (source / "acme_plugins.py").write_text(MODULE)
    options = ("--no-index", "--no-deps", "--no-build-isolation", "--target", target)
    scripts.run(sys.executable, "-m", "pip", "install", *options, source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(target)
        yield


def test_its_names_train():
    model, trainer = Model(), make_trainer("ACME_max_norm", "acme_small_scale", Recipe(clip=0.05))
    trainer.fit(model)
    assert (type(trainer.strategy).__name__, trainer.scaler.get_scale()) == ("MaxNorm", 64)
    assert_matches(train(Recipe(clip=0.05, clip_by=float("inf"))), [snapshot(model.net)], "stoke_amp")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("acme_broken", ImportError, "entry point 'acme_missing:Strategy', which failed to load"),
        ("acme_wrong_kind", TypeError, "StokeAMPPrecision and not a Strategy"),
        ("stoke_acne", ValueError, "Did you mean 'stoke_acme'"),
    ],
)
def test_faults_name_the_entry_point(name, error, message):
    with pytest.raises(error, match=message):
        make_trainer(name)
