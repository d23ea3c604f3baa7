"""Meshes from YAML, in the `stoke` command, and on their page of the manual."""

import re
import sys
from types import SimpleNamespace

import lightning as L
import pytest
import yaml

from _stoke_command import main
from stoke_lightning.cli.compare import strategy_arguments
from stoke_lightning.cli.job import Job
from stoke_lightning.cli.plan import estimate
from stoke_lightning.cli.planning.costs import DDP, FSDP, OSS, Choice
from tests.support import scripts
from tests.support.models.decoders import PLAN, Case
from tests.support.runs.mesh import TENSOR, LanguageModel
from tests.support.snippets import snippets
from tests.support.training import assert_matches, make_trainer

MODEL = "tests.support.jobs.decoder.Model"


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    settings = {"tensor_parallel": 2, "tensor_plan": PLAN}
    strategy = {"class_path": "stoke_lightning.StokeFSDPStrategy", "init_args": settings}
    trainer = {"strategy": strategy, "accelerator": "cpu", "devices": 2}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"model": {"class_path": MODEL}, "trainer": trainer}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", str(scripts.ROOT))


def stoke(line):
    return scripts.run(sys.executable, "-m", "stoke_lightning", *line.split(), cwd=".").stdout


@pytest.mark.all_variants_only
def test_verify_takes_the_configs_mesh():
    assert "Match:" in stoke("verify -c run.yaml --trainer.devices 4 --steps 2")


@pytest.mark.all_variants_only
def test_compare_times_each_mesh():
    pairs = "--strategies stoke_ddp stoke_fsdp --precisions 32-true"
    out = stoke(f"compare -c run.yaml {pairs} --steps 2 --meshes tensor=2 context=3")
    for strategy in ("stoke_ddp", "stoke_fsdp"):
        assert all(re.search(rf"{strategy}{mesh} +32-true +[\d.]+ +\d+", out) for mesh in ("", " tensor_parallel=2"))
        assert re.search(f"{strategy} context_parallel=3 .*must divide the number of ranks", out)


@pytest.mark.all_variants_only
@pytest.mark.parametrize("mesh", [(2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("name", ["stoke_ddp", "stoke_fsdp"])
def test_the_recommended_arguments_give_what_compare_timed(name, mesh, tmp_path):
    config = yaml.safe_load((tmp_path / "run.yaml").read_text())
    config["trainer"]["strategy"]["init_args"]["activation_checkpointing"] = True
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    recommended = strategy_arguments(Job("fit", ["--seed_everything=0", "-c", "run.yaml"]), name, mesh)
    (job := Job("fit", ["--seed_everything=0", "-c", "run.yaml", *recommended])).build()
    found = job.trainer_arguments()["strategy"]
    assert (found.strategy_name, found.tensor_parallel, found.context_parallel) == (name, *mesh)
    assert list(found.tensor_plan or ()) == (sorted(PLAN) if mesh[0] > 1 else [])
    assert name == "stoke_ddp" or found.activation_checkpointing


@pytest.mark.parametrize("line", ["compare --meshes 2x2", "plan --devices 2 --memory 80", "plan --memory 1GB"])
def test_a_bad_option_is_one_line(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*line.split(), "-c", "run.yaml"])
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_plan_counts_what_each_strategy_sends_and_holds():
    rows = {row.choice: row for row in estimate(["-c", "run.yaml"], 4, 8)[0]}
    weights = sum(param.nbytes for param in Case().make_net().parameters())
    ddp, oss, fsdp = (rows[choice] for choice in (Choice(DDP, 4), Choice(OSS, 4), Choice(FSDP, 4, group=4)))
    assert ddp.traffic == oss.traffic == 2 * weights * 3 / 4
    assert fsdp.traffic == (3 * weights - 23 * 32 * 4) * 3 / 4  # the embedding is gathered once
    assert ddp.memory - oss.memory == pytest.approx(3 * weights * 3 / 4, rel=0.01)  # gradients and two moments
    assert {(choice.tensor, choice.context) for choice in rows} == {(1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (4, 1)}
    assert (ddp.samples, rows[Choice(DDP, 4, 2, 2)].samples) == (16, 4)
    assert rows[Choice(FSDP, 4, group=4, recomputes=True)].memory < fsdp.memory


def test_plan_prints_the_yaml_of_the_best_that_fits(capsys):
    least = min(row.memory for row in estimate(["-c", "run.yaml"], 16, 8)[0])
    assert main(["plan", "-c", "run.yaml", "--devices", "16", "--memory", f"{least / 1e6 * 1.001}MB"]) == 0
    table, best = capsys.readouterr().out.split("\ntrainer:")
    trainer = yaml.safe_load(f"trainer:{best}")["trainer"]
    assert "arithmetic, not measurement" in table and (trainer["devices"], trainer["num_nodes"]) == (8, 2)
    assert trainer["strategy"]["init_args"]["tensor_plan"] == PLAN
    assert main(["plan", "-c", "run.yaml", "--devices", "16", "--memory", f"{least / 1e6 * 0.999}MB"]) == 1
    assert "Nothing fits" in capsys.readouterr().out


def test_plan_says_when_it_cannot_trace(capsys):
    assert main(["plan", "-c", "run.yaml", "--devices", "2", "--memory", "1GB", "--model.branches", "true"]) == 2
    assert "on tensors without values" in capsys.readouterr().err


@pytest.mark.all_variants_only
def test_plan_takes_a_pretrained_model_and_padded_batches(tmp_path):
    Case("llama").make_net().save_pretrained(tmp_path / "llama")
    config = {"model": {"class_path": MODEL, "init_args": {"pretrained": "llama"}}}
    (tmp_path / "llama.yaml").write_text(yaml.safe_dump(config))
    rows, _ = estimate(["-c", "llama.yaml"], 2, 8)
    assert {(row.choice.tensor, row.choice.context) for row in rows} == {(1, 1), (1, 2), (2, 1)}


def with_the_pages_plan():
    def trainer(strategy, devices):
        return make_trainer(strategy, max_epochs=1, devices=devices)

    exec(snippets("docs/mesh.md")[1], names := {"L": SimpleNamespace(Trainer=trainer)})
    names["trainer"].fit(module := LanguageModel(Case(), TENSOR))
    return module.net.state_dict()


def test_the_page(ranks):
    exec(snippets("docs/mesh.md")[0], names := {"L": L})
    assert names["trainer"].distributed_sampler_kwargs == {"num_replicas": 2, "rank": 0}
    assert_matches(Case().reference(), ranks(2)(with_the_pages_plan))
