"""The commands of docs/command.md."""

import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from stoke_lightning.cli.availability import obstacle
from stoke_lightning.cli.compare import recommend
from stoke_lightning.cli.trials.plot import Point
from tests.support import scripts
from tests.support.snippets import snippets

QUICK, SLOW = (
    [line.partition("#")[0].removeprefix("stoke ") for line in block.splitlines()]
    for block in snippets("docs/command.md", "sh")
)
ON_RANKS = "verify -c run.yaml --trainer.devices 2 --trainer.strategy"


def test_help_imports_neither_torch_nor_lightning():
    done = scripts.run(sys.executable, "-X", "importtime", "-c", "from _stoke_command import main; main(['--help'])")
    assert "verify" in done.stdout
    assert not re.search(r"\| +(torch|lightning|stoke_lightning)$", done.stderr, re.MULTILINE)


def test_the_pages_commands(stoke, project):
    outputs = []
    for line in QUICK:
        done = stoke(line)
        assert done.status == 0, done.err
        assert (project / "runs").exists() == (len(outputs) >= 2)
        outputs.append(done.out)
    doctor, dry, _, _, validated, inspected, _, planned = outputs
    assert "num_nodes: 8\n  strategy: stoke_ddp" in planned
    assert re.search(r"stoke_fsdp +yes", doctor) and "dry run passed" in dry
    assert re.search(r"peft +\d.*\nbitsandbytes +(\d|not installed. For QLoRA).*\ntorchao ", doctor)
    rows = re.findall(r"checkpoint_(\d+).ckpt +(\S+)", validated)
    assert [step for step, _ in rows] == ["6", "12", "18"] and len({error for _, error in rows}) == 3
    assert "4 tensors, 50 elements" in inspected
    assert sorted(path.name for path in project.glob("runs/*.yaml")) == ["config-v1.yaml", "config.yaml"]
    saved = torch.load("runs/checkpoints/checkpoint_18.ckpt", weights_only=True)
    assert torch.equal(load_file("net.safetensors")["0.weight"], saved["state_dict"]["net.0.weight"])

    other = stoke("validate -c run.yaml --model.width 3 --ckpt_path runs/checkpoints/checkpoint_6.ckpt")
    assert other.status == 2 and "does not fit this run" in other.err
    (project / "runs/checkpoints/checkpoint_12.ckpt").write_bytes(b"")
    done = stoke("test -c run.yaml --ckpt_path runs/checkpoints")
    assert done.status == 2 and "is empty" in done.err and re.search(r"checkpoint_18.ckpt +0\.", done.out)


def test_verify_matches_in_fp32_and_in_half_precision(stoke_process, project):
    done = stoke_process(f"{SLOW[0]} --model.fault weighted --trainer.accumulate_grad_batches 2")
    assert done.stdout.count("Match:") == 2 and not (project / "runs").exists()


def test_verify_finds_a_loss_that_is_no_mean(stoke_process):
    done = stoke_process(f"{ON_RANKS} stoke_ddp --model.fault sum --model.lr 0.01", succeeds=False)
    assert done.returncode == 1 and all(word in done.stdout for word in ("MISMATCH", "net.0.weight", "not a mean"))


@pytest.mark.parametrize(("fault", "precision"), [("scale", "stoke_bf16"), ("bias", "stoke_apex_o2")])
def test_verify_finds_gradients_that_are_five_percent_off_in_half_precision_only(stoke_process, fault, precision):
    done = stoke_process(f"{ON_RANKS} stoke_ddp --trainer.precision {precision} --model.fault {fault}", succeeds=False)
    assert done.returncode == 1 and re.findall("Match|MISMATCH", done.stdout) == ["Match", "MISMATCH"]
    assert fault == "scale" or "net.0.bias differs most" in done.stdout


@pytest.mark.parametrize(("tolerance", "matches"), [(0.02, False), (0.06, True)])
def test_a_given_tolerance_holds_for_each_tensor(stoke_process, tolerance, matches):
    line = f"{ON_RANKS} stoke_ddp --trainer.precision stoke_amp --model.fault bias --tolerance {tolerance}"
    overall = re.findall(r"the weights differ by (\S+)", stoke_process(line, succeeds=matches).stdout)
    assert len(overall) == 2 and float(overall[1]) < 0.02


@pytest.mark.parametrize("flags", ["", "--trainer.precision stoke_deepspeed_bf16"], ids=["as it is", "bf16 weights"])
def test_the_digits_example_passes_verify(stoke_process, flags):
    assert stoke_process(f"verify -c {scripts.ROOT}/examples/digits.yaml {flags}").stdout.count("Match:") == 2


def test_compare_makes_a_row_of_each_failure(stoke_process, project):
    line = f"{SLOW[1]} --strategies stoke_ddp stoke_dp stoke_oss --model.fault=by_strategy"
    out = stoke_process(line).stdout
    assert re.search(r"stoke_ddp +32-true +[\d.]+ +\d+", out) and "--trainer.strategy stoke_ddp" in out
    assert re.search("stoke_dp .*was killed", out) and re.search("stoke_oss .*out of memory", out)
    assert not (project / "runs").exists()


def test_a_run_that_hangs_is_ended(stoke_process):
    done = stoke_process("verify -c run.yaml --model.fault hang --timeout 0.5", succeeds=False, leaves_none=5)
    assert "no end in 0.5 s" in done.stderr


def test_the_leanest_of_the_fastest_is_recommended():
    assert recommend([Point("fast", 9, 100), Point("close", 5, 96), Point("lean", 1, 90)]).name == "close"


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_predict_and_the_other_exports(stoke, project):
    folder = '{"class_path": "stoke_lightning.StokeCheckpointIO", "init_args": {"format": "folder"}}'
    assert (
        stoke(
            "fit -c run.yaml --trainer.callbacks+=stoke_lightning.callbacks.WeightEMA --trainer.plugins", folder
        ).status
        == 0
    )
    saved = "runs/checkpoints/checkpoint_12.ckpt"
    assert (project / saved).is_dir() and "4 tensors, 50 elements" in stoke(f"inspect {saved}").out
    assert "predicted 48" in stoke(f"predict -c run.yaml --ckpt_path {saved}").out
    assert stoke(f"export {saved} one.ckpt").status == stoke(f"export {saved} ema.safetensors --ema").status == 0
    whole = torch.load("one.ckpt", weights_only=True)
    average = load_file("ema.safetensors")["net.0.weight"]
    assert torch.equal(average, whole["stoke"]["weight_ema"]["weights"]["net.0.weight"])
    assert not torch.equal(average, whole["state_dict"]["net.0.weight"])


def test_doctor_names_the_fix_for_a_horovod_that_is_not_built_for_the_device():
    import horovod.torch as hvd

    assert obstacle("stoke_horovod", torch.device("cpu")) is None
    assert ("build_horovod --nccl" in str(obstacle("stoke_horovod", torch.device("cuda")))) != bool(hvd.nccl_built())
