"""The names and classes in a stock LightningCLI."""

import math
import sys

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

import stoke_lightning as stoke
from tests.support import scripts
from tests.support.training import CLASSES, assert_identical

CLASS_PATHS = """
trainer:
  strategy:
    class_path: stoke_lightning.StokeOSSSDDPStrategy
    init_args:
      reduce_buffer_size: "4096"
      timeout: 120
      clip_norm_type: inf
  precision: null
  plugins:
    - class_path: stoke_lightning.StokeApexPrecision
      init_args:
        opt_level: o2
        loss_scale: 1e3
        keep_batchnorm_fp32: "False"
"""


@pytest.fixture
def parse(monkeypatch):
    def parse(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", "--trainer.accelerator=cpu", *map(str, arguments)])
        return LightningCLI(BoringModel, run=False, seed_everything_default=False).trainer

    return parse


@pytest.mark.parametrize("strategy", CLASSES)
def test_flags(parse, strategy):
    trainer = parse("--trainer.strategy", strategy, "--trainer.precision", "stoke_apex_O2")
    assert (type(trainer.strategy), trainer.precision_plugin.name) == (CLASSES[strategy], "stoke_apex_o2")


@pytest.mark.parametrize(("flag", "expected"), [("32", "32-true"), ("64", "64-true"), ("bf16-mixed", "bf16-mixed")])
def test_lightnings_own_flags_parse_as_before(parse, flag, expected):
    plugin = parse("--trainer.precision", flag).precision_plugin
    assert (plugin.precision, type(plugin).__module__.partition(".")[0]) == (expected, "lightning")


def test_class_paths_as_flags(parse):
    trainer = parse(
        "--trainer.strategy=stoke_lightning.StokeOSSStrategy", "--trainer.precision=stoke_lightning.StokeBF16Precision"
    )
    assert (trainer.strategy.strategy_name, trainer.precision_plugin.name) == ("stoke_oss", "stoke_bf16")


def test_settings_as_flags(parse):
    trainer = parse(
        *("--trainer.strategy=stoke_lightning.StokeOSSStrategy", "--trainer.strategy.bucket_cap_mb=1e-3"),
        *("--trainer.strategy.timeout=0:02:00", "--trainer.strategy.broadcast_fp16=True"),
        *("--trainer.precision=stoke_lightning.StokeAMPPrecision", "--trainer.precision.init_scale=8"),
    )
    strategy = trainer.strategy
    assert (strategy.ddp_arguments["bucket_cap_mb"], strategy.broadcast_fp16) == (1e-3, True)
    assert (strategy.group_settings.timeout.seconds, trainer.scaler.get_scale()) == (120, 8)


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_class_paths_as_people_save_them(parse, save, tmp_path):
    (tmp_path / "config.yaml").write_bytes(save(CLASS_PATHS.lstrip()))
    trainer = parse("--config", tmp_path / "config.yaml")
    strategy, precision = trainer.strategy, trainer.precision_plugin
    assert (type(strategy), strategy.reduce_buffer_size) == (stoke.StokeOSSSDDPStrategy, 4096)
    assert (strategy.step_options.clip_norm_type, strategy.group_settings.timeout.seconds) == (math.inf, 120)
    assert (precision.name, trainer.scaler.get_scale(), precision.casting.keep_batchnorm) == (
        "stoke_apex_o2",
        1000,
        False,
    )


@pytest.mark.parametrize(
    "cls", [*CLASSES.values(), stoke.StokeAMPPrecision, stoke.StokeBF16Precision, stoke.StokeApexPrecision]
)
def test_every_class_prints_a_config_that_builds_it_again(parse, cls, capsys, tmp_path):
    key = "strategy" if cls in CLASSES.values() else "plugins"
    with pytest.raises(SystemExit):
        parse(f"--trainer.{key}={{class_path: stoke_lightning.{cls.__name__}}}", "--print_config")
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out)
    trainer = parse("--config", tmp_path / "config.yaml")
    assert cls in (type(trainer.strategy), type(trainer.precision_plugin))


CHECKPOINTS = """
trainer:
  plugins:
    - class_path: stoke_lightning.StokeCheckpointIO
      init_args: {format: Folder, asynchronous: "true"}
  callbacks:
    - class_path: stoke_lightning.callbacks.Checkpoint
      init_args: {dirpath: runs, every_n_steps: "500", filename: "run_{step:06d}"}
    - class_path: stoke_lightning.callbacks.KeepNCheckpoints
      init_args: {n: 3}
    - class_path: stoke_lightning.callbacks.SaveCheckpointState
      init_args: {k: 2, states: [model, Weight_EMA]}
    - class_path: stoke_lightning.callbacks.LoadCheckpointStates
      init_args: {states: optimizer}
"""


def test_checkpoint_settings_survive_a_printed_config(parse, capsys, tmp_path):
    (tmp_path / "config.yaml").write_text(CHECKPOINTS)
    with pytest.raises(SystemExit):
        parse("--config", tmp_path / "config.yaml", "--print_config")
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    trainer = parse("--config", tmp_path / "printed.yaml")
    (keep, save, load), saver = trainer.callbacks[:3], trainer.checkpoint_callback
    assert (trainer.strategy.checkpoint_io.format, trainer.strategy.checkpoint_io.asynchronous) == ("folder", True)
    assert (saver.every_n_steps, saver.filename, keep.n, save.k) == (500, "run_{step:06d}", 3, 2)
    assert (save.states, load.states) == (["model", "weight_ema"], ["optimizer"])


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["{}", CLASS_PATHS], ids=["names", "class paths"])
def test_a_printed_config_gives_the_same_run_in_a_fresh_process(overrides, tmp_path):
    (tmp_path / "overrides.yaml").write_text(overrides)
    (tmp_path / "command.py").write_text("import runpy; runpy.run_module('stoke_lightning', run_name='__main__')")
    command = (sys.executable, tmp_path / "command.py", "fit")  # a script starts warm, and `-m` does not
    arguments = ("--config", scripts.ROOT / "examples/digits.yaml", "--config=overrides.yaml", "--trainer.max_epochs=1")
    printed = scripts.run(*command, *arguments, "--print_config", cwd=tmp_path).stdout
    (tmp_path / "printed.yaml").write_text(printed)
    (tmp_path / "digits.py").symlink_to(scripts.ROOT / "examples/digits.py")  # for its class paths
    assert len(yaml.safe_load(printed)["trainer"]["callbacks"]) == 6

    for run in (arguments, ("--config=printed.yaml",)):
        assert "stoke_oss_sddp" in scripts.run(*command, *run, cwd=tmp_path).stdout
    first, second = (torch.load(path) for path in sorted(tmp_path.glob("runs/**/*.ckpt")))
    assert_identical(first["state_dict"], second["state_dict"])
    averages = [saved["stoke"]["weight_ema"] for saved in (first, second)]
    assert averages[0].pop("keys") == averages[1].pop("keys")
    assert_identical(*averages)
    assert second["stoke"]["extras"] == {"dataset": "digits"}


def test_class_paths_need_no_import(tmp_path):
    (tmp_path / "config.yaml").write_text(CLASS_PATHS)
    program = """
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
trainer = LightningCLI(BoringModel, run=False).trainer
print(trainer.strategy.strategy_name, trainer.precision_plugin.name)
"""
    done = scripts.run(sys.executable, "-c", program, "--config=config.yaml", "--trainer.accelerator=cpu", cwd=tmp_path)
    assert done.stdout.split() == ["stoke_oss_sddp", "stoke_apex_o2"]
