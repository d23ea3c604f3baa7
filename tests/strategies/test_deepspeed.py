"""What is DeepSpeed's own: its config, offloading and sizes."""

import json
import logging
import re
from itertools import product

import lightning as L
import pytest
from torch.utils.data import DataLoader, TensorDataset

from stoke_lightning import StokeDeepSpeedPrecision, StokeDeepSpeedStrategy
from tests.support.models.gan import ROUTINES, PlainLoop, fit_manually, keeps_gradients
from tests.support.oracle import Recipe, global_batches, snapshot, train
from tests.support.runs.checkpoints import FIXTURES, RECIPE
from tests.support.runs.settings import WINDOWS, compare
from tests.support.training import ZERO, Model, assert_matches, fit, make_trainer

# As the Hugging Face docs have people write it.
CONFIG = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 5, "initial_scale_power": 8, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 2,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "allgather_partitions": True,
        "overlap_comm": True,
        "reduce_bucket_size": 2e2,
        "contiguous_gradients": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "steps_per_print": 4,
    "wall_clock_breakdown": False,
    "tensorboard": {"enabled": False},
}


def fit_and_look(strategy, precision, recipe, settings, attributes, path=None):
    """The weights, and attributes of DeepSpeed's engine."""
    seen = []

    def look(trainer, _):
        (engine,) = trainer.strategy.engine.engines.values()
        assert type(engine).__base__.__name__ == "DeepSpeedEngine"
        for name in attributes:
            value = engine
            for part in name.split("."):
                value = getattr(value, part)
            seen.append(value() if callable(value) else value)

    model, callback = Model(recipe), L.pytorch.callbacks.LambdaCallback(on_train_end=look)
    make_trainer(strategy, precision, recipe, settings, callbacks=[callback]).fit(model, ckpt_path=path)
    return snapshot(model.net), seen


def check(run, strategy, settings, expected, precision=None, recipe=WINDOWS, path=None):
    states, seen = zip(*run(fit_and_look, strategy, precision, recipe, settings, list(expected), path), strict=True)
    assert dict(zip(expected, seen[0], strict=True)) == expected
    assert_matches(train(recipe), states, precision)


@pytest.mark.parametrize(("stage", "strategy"), list(enumerate(["stoke_deepspeed", *ZERO])))
def test_each_name_runs_its_stage(run, strategy, stage):
    check(run, strategy, {}, {"zero_optimization_stage": stage})


@pytest.mark.parametrize("precision", [None, "stoke_amp", "stoke_deepspeed"])
@pytest.mark.parametrize("recipe", [WINDOWS, Recipe("AdamW", clip=0.5)])
@pytest.mark.parametrize("strategy", ZERO)
def test_cpu_offload(run, strategy, recipe, precision):
    settings, expected = {"offload_optimizer": "CPU"}, {"optimizer.cpu_offload": True}
    if strategy.endswith("3"):
        settings["offload_parameters"] = "cpu"
        expected = {"optimizer.offload_optimizer": True, "optimizer.offload_param": True}
    check(run, strategy, settings, expected, precision, recipe)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("strategy", ZERO)
def test_offloading_resumes_and_serves_manual_optimization(run, strategy):
    settings = {"offload_optimizer": "cpu"}
    check(run, strategy, settings, {}, "stoke_deepspeed", RECIPE, FIXTURES / "version1.ckpt")
    for routine in (*ROUTINES, keeps_gradients):
        assert_matches(PlainLoop().train(routine), run(fit_manually, strategy, None, routine, settings))


@pytest.mark.parametrize("strategy", ["stoke_deepspeed", *ZERO])
def test_small_buckets_mean_more_collectives(run, strategy):
    default, changed = compare(run, strategy, {"reduce_bucket_size": "1e2"})
    assert changed[2] > default[2]


def test_sizes_reach_deepspeed(run):
    names = ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
    sizes = dict(zip(names, (50, 20, 300, 400), strict=True))
    check(run, ZERO[2], sizes, {f"zero_{name}": size for name, size in sizes.items()})


def test_at_stage_3_weights_that_do_not_persist_are_gathered_again_for_backward(run):
    default, changed = compare(run, ZERO[2], {"param_persistence_threshold": 0, "prefetch_bucket_size": 0})
    assert changed[1] > default[1]


@pytest.mark.parametrize(
    ("strategy", "key"),
    [
        *product(ZERO, ["overlap_comm", "contiguous_gradients", "reduce_scatter"]),
        *product(ZERO[:2], ["round_robin_gradients"]),
    ],
)
def test_zeros_switches_keep_the_weights_right(ranks, strategy, key):
    value = key in ("overlap_comm", "round_robin_gradients")
    config = {"zero_optimization": {key: value, "reduce_bucket_size": 150}}
    check(ranks(3), strategy, {"config": config}, {f"_config.zero_config.{key}": value})


@pytest.mark.parametrize("config", [{"gradient_predivide_factor": 2}, {"prescale_gradients": True}])
def test_stage_0_divides_where_it_is_told(run, config):
    check(run, "stoke_deepspeed", {"config": config}, {f"_config.{key}": value for key, value in config.items()})


def test_keys_without_effect_are_listed_in_one_warning():
    zero = {"stage": 2, "stage3_max_live_parameters": 1e9, "allgather_bucket_size": 5e8}
    config = {"zero_optimization": zero, "memory_breakdown": False, "fp16": {"enabled": False, "unknown": 1}}
    with pytest.warns(UserWarning, match=r"here: \S+allgather_bucket_size, \S+stage3_max_live_parameters.$"):
        StokeDeepSpeedStrategy(config=config | {"steps_per_print": float("inf")})


def fit_from_file(strategy, path):
    lines, handler, log = [], logging.Handler(), logging.getLogger("lightning.pytorch.stoke")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    model, trainer = Model(), make_trainer(strategy, "stoke_deepspeed", settings={"config": path}, settle=False)
    trainer.fit(model)
    log.removeHandler(handler)
    return snapshot(model.net), trainer.strategy.strategy_name, trainer.scaler.get_scale(), lines


@pytest.mark.filterwarnings("ignore:These keys of the DeepSpeed config have no effect.*allgather_partitions.$")
def test_a_json_config(run, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))
    states, names, scales, lines = zip(*run(fit_from_file, "stoke_deepspeed", tmp_path / "ds.json"), strict=True)
    assert_matches(train(Recipe()), states, "stoke_deepspeed")
    assert (names[0], scales[0]) == ("stoke_deepspeed_zero2", 2**10)
    assert lines == ([f"step={step}, lr=[0.1, 0.1]" for step in (4, 8, 12)], [])


@pytest.mark.filterwarnings("ignore:These keys of the DeepSpeed config have no effect.*allgather_partitions.$")
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"cpu"', '"CPU"').replace('"auto"', '"Auto"').replace("stage", "Stage").encode(),
        lambda text: re.sub(r": ([\d.]+|true|false)", r': "\1"', text).encode(),
    ],
)
def test_a_config_as_people_save_it(tmp_path, save):
    (tmp_path / "ds.json").write_bytes(save(json.dumps(CONFIG, indent=2)))
    assert (
        StokeDeepSpeedStrategy(config=str(tmp_path / "ds.json")).config == StokeDeepSpeedStrategy(config=CONFIG).config
    )


@pytest.mark.parametrize("text", ['{"steps_per_print": 1,}', '{"fp16": {}, "fp16": {}}', ""])
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ValueError, match=r"ds.json' cannot be read as JSON"):
        StokeDeepSpeedStrategy(config=tmp_path / "ds.json")


class Batched(Model):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*global_batches(1)[0]), batch_size=4)


def refuse_config(strategy, config, precision, message):
    model = Batched()
    with pytest.raises(ValueError, match=message):
        make_trainer(strategy, precision, Recipe(accumulate=2), {"config": config}).fit(model)
    assert model.global_step == 0


@pytest.mark.parametrize(
    ("config", "precision", "message"),
    [
        ({"gradient_accumulation_steps": 4}, None, r"steps=4, which conflicts with Trainer\(accumulate_grad_batches=2"),
        ({"train_micro_batch_size_per_gpu": 8}, None, "the data loader's batch_size=4"),
        ({"train_batch_size": 8}, None, "the 16 rows of an optimizer step"),
        ({"zero_optimization": {"stage": 3}}, None, "stage=3, which conflicts with stage=1"),
        ({"bf16": {"enabled": True}}, None, "bf16.enabled=True. Pass precision='stoke_deepspeed_bf16'"),
        ({"fp16": {"enabled": False}}, "stoke_deepspeed", "fp16.enabled=False"),
        ({"fp16": {"hysteresis": 3}}, "stoke_amp", "Pass precision='stoke_deepspeed'"),
        ({"fp16": {"hysteresis": 3}}, StokeDeepSpeedPrecision(hysteresis=2), "fp16.hysteresis=3, and the precision 2"),
        ({"optimizer": {"type": "Adam"}}, None, "'Adam', which conflicts with the SGD from `configure_optimizers`"),
        ({"zero_optimization": {"overlap_com": True}}, None, "Did you mean 'overlap_comm'"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "bf16-true", "fp32 masters"),
        ({"gradient_predivide_factor": 2}, None, "stage 0 only"),
        ({"amp": {"enabled": True}, "fp16": {"loss_scale": 1e60}}, None, r"(?s)stoke_apex.*fp16.loss_scale=1e\+60"),
        ({"zero_optimization": 2}, None, "zero_optimization must be a dict"),
    ],
)
def test_a_conflict_or_an_unknown_key_is_an_error(run, config, precision, message):
    run(refuse_config, ZERO[0], config, precision, message)


@pytest.mark.parametrize("strategy", ["stoke_deepspeed", ZERO[2]])
def test_the_flops_profiler_reports_the_whole_model(run, strategy, tmp_path):
    settings = {"flops_profiler": {"profile_step": 2, "output_file": str(tmp_path / "flops.txt")}}
    assert_matches(train(Recipe()), run(fit, strategy, settings=settings))
    report = (tmp_path / "flops.txt").read_text()
    assert "Profile Summary at step 2" in report
    multiplications = 6 * (7 * 13 + 13 * 17 + 17 * 13 + 13 * 11)
    assert re.search(rf"fwd MACs per GPU: +{multiplications / 1000:.2f} KMACs", report)
    assert re.search(r"params per GPU: +(756|899) ", report), "it may count the tied weight twice"


def checkpointing_settings(strategy):
    from deepspeed.runtime.activation_checkpointing import checkpointing

    fit(strategy, settings={"config": {"activation_checkpointing": {"number_checkpoints": 7}}}, max_steps=1)
    return checkpointing.num_layers


def test_the_activation_checkpointing_section_configures_deepspeeds_own_function(run):
    assert run(checkpointing_settings, "stoke_deepspeed") == [7, 7]
