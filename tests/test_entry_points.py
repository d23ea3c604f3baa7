"""Another package, examples/plugin, adds names. It is built and installed by pip, into a folder of the test's own."""

import shutil
import sys

import pytest

from tests.support import scripts
from tests.support.examples import as_a_clone, commands, execute
from tests.support.oracle import Recipe, snapshot, train
from tests.support.training import Model, assert_matches, make_trainer

# They go at the end of the example's pyproject.toml, among its strategies.
MORE_NAMES = """
stoke_acme = "acme_plugins:MaxNorm"
acme_broken = "acme_missing:Strategy"
acme_wrong_kind = "acme_plugins:small_scale"
"""


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(scripts.ROOT / "examples/plugin", source, dirs_exist_ok=True)
    with open(source / "pyproject.toml", "a") as file:
        file.write(MORE_NAMES)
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


def test_the_command_of_the_examples_readme(tmp_path):
    install, fit = commands("A plugin")
    assert (as_a_clone(tmp_path) / install[-1] / "pyproject.toml").exists()
    seen = execute(tmp_path, *fit, "--trainer.max_epochs=1")
    assert (seen["strategy"], seen["precision"]) == ("stoke_single", "stoke_amp") and seen["accuracy"] > 0.7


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
