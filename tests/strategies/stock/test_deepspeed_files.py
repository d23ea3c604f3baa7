"""DeepSpeed configs that have `optimizer` and `scheduler` sections, and "auto" values."""

import copy
import json
from dataclasses import dataclass

import lightning as L
import pytest
import torch

from stoke_lightning import StokeDeepSpeedStrategy
from tests.support.oracle import Net, Recipe, between, global_batches, loss_of, snapshot, train
from tests.support.training import ZERO, Model, assert_matches, fit, make_trainer, my_batches

pytestmark = pytest.mark.filterwarnings("ignore:These keys of the DeepSpeed config have no effect")

ADAM = {"lr": 0.02, "betas": [0.8, 0.95], "eps": 1e-3, "weight_decay": 0.1}
ALL_AUTO = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(ADAM, "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
    },
}
# With the keys of Hugging Face's example for stage 3.
HUGGING_FACE = {
    **ALL_AUTO,
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        **{key: {"device": "cpu", "pin_memory": True} for key in ("offload_optimizer", "offload_param")},
        **dict.fromkeys(("overlap_comm", "contiguous_gradients", "stage3_gather_16bit_weights_on_model_save"), True),
        **dict.fromkeys(("sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"), 1e9),
        **dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto"),
        "stage3_param_persistence_threshold": "auto",
    },
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"), "auto"),
    "train_micro_batch_size_per_gpu": "auto",
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
}
SCHEDULES = {
    "WarmupLR": {"last_batch_iteration": -1, "warmup_min_lr": 0.001, "warmup_max_lr": 0.03, "warmup_num_steps": 5},
    "WarmupDecayLR": {"warmup_max_lr": 0.02, "warmup_num_steps": 3, "total_num_steps": 12, "warmup_type": "linear"},
    "WarmupCosineLR": {"warmup_min_ratio": 0.1, "warmup_num_steps": 3, "total_num_steps": 12},
    "OneCycle": {
        "cycle_min_lr": 0.002,
        "cycle_max_lr": 0.02,
        "cycle_first_step_size": 4,
        "cycle_second_step_size": None,
    },
    "LRRangeTest": {"lr_range_test_min_lr": 0.005, "lr_range_test_step_size": 4},
    "CosineAnnealingLR": {"T_max": 12},
}


class WithoutOptimizer(L.LightningModule):
    def __init__(self, recipe=None, seed=0):
        super().__init__()
        self.net, self.rates = Net(seed=seed), []

    def training_step(self, batch):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        return loss_of(self.net, batch)

    def train_dataloader(self):
        return my_batches(6)


class ReturnsNone(WithoutOptimizer):
    def configure_optimizers(self):
        return None


@dataclass(frozen=True)
class OneGroup(Recipe):
    def make_optimizer(self, net):
        return getattr(torch.optim, self.optimizer)([p for p in net.parameters() if p.requires_grad], **self.options)


def under_deepspeed_itself(_, config):
    """Its own engine makes the optimizer and the scheduler, and steps them. Each rank trains on the whole batch."""
    from stoke_lightning.engines.deepspeed.library import choose_accelerator, starting

    choose_accelerator(torch.device("cpu"))
    import deepspeed

    net, rates, config = Net(), [], copy.deepcopy(config)
    config["optimizer"]["params"]["torch_adam"] = True  # its own kernel would be compiled
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0}
    start, params = snapshot(net), [param for param in net.parameters() if param.requires_grad]
    with starting(torch.device("cpu")):
        engine, optimizer, *_ = deepspeed.initialize(model=net, model_parameters=params, config=config)
    for batch in global_batches(6) * 2:
        rates.append(optimizer.param_groups[0]["lr"])
        engine.backward(loss_of(engine, batch))
        engine.step()
    engine.destroy()
    return between(start, snapshot(net)), rates


def fit_in_two_parts(strategy, config, path):
    first, second = WithoutOptimizer(), ReturnsNone(seed=1)
    save = L.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda trainer, *_: trainer.global_step == 4 and trainer.save_checkpoint(path)
    )
    make_trainer(strategy, settings={"config": config}, max_steps=5, callbacks=[save]).fit(first)
    assert "configure_optimizers" not in vars(first)
    make_trainer(strategy, settings={"config": config}).fit(second, ckpt_path=path)
    return snapshot(second.net), first.rates[:4] + second.rates


@pytest.mark.parametrize(("name", "stage"), list(zip(SCHEDULES, [*ZERO, "stoke_deepspeed", *ZERO[:2]], strict=True)))
def test_the_sections_train_and_resume_as_deepspeeds_own_engine_trains(run, tmp_path, name, stage):
    config = {"optimizer": {"type": "Adam", "params": ADAM}, "scheduler": {"type": name, "params": SCHEDULES[name]}}
    reference, expected = run(under_deepspeed_itself, stage, config)[0]
    states, rates = zip(*run(fit_in_two_parts, stage, config, tmp_path / "a.ckpt"), strict=True)
    assert rates[0] == expected and len(set(expected)) > 3
    assert_matches(reference, states)


@pytest.mark.parametrize(
    ("section", "recipe"),
    [
        ({"type": "adam", "params": ADAM | {"adam_w_mode": False}}, OneGroup("Adam", ADAM)),
        (
            {"type": "AdamW", "params": {"lr": "2e-2", "eps": 1e-3, "betas": "auto", "weight_decay": "auto"}},
            OneGroup("AdamW", {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.0}),
        ),
        ({"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}, OneGroup("SGD", {"lr": 0.1, "momentum": 0.9})),
    ],
)
def test_optimizers_have_deepspeeds_defaults(run, section, recipe):
    states = run(fit, ZERO[0], model=WithoutOptimizer, settings={"config": {"optimizer": section}})
    assert_matches(train(recipe), states)


@pytest.mark.parametrize("recipe", [Recipe("AdamW", clip=0.5, accumulate=2), Recipe("AdamW", one_cycle=True)])
def test_auto_defers_to_the_module_and_the_trainer(run, tmp_path, recipe):
    (tmp_path / "ds.json").write_text(json.dumps(HUGGING_FACE))
    assert_matches(train(recipe), run(fit, "stoke_deepspeed", None, recipe, settings={"config": tmp_path / "ds.json"}))


def rates_of_groups(strategy, config):
    rates = []
    note = L.pytorch.callbacks.LambdaCallback(
        on_before_optimizer_step=lambda *call: rates.append([group["lr"] for group in call[2].param_groups])
    )
    fit(strategy, None, Recipe("AdamW", accumulate=2), settings={"config": config}, callbacks=[note])
    return rates


def test_the_configs_scheduler_drives_the_modules_optimizer(run):
    auto = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "total_num_steps"), "auto")
    config = {
        "optimizer": {"type": "Adam", "params": {"lr": 0.02, "weight_decay": 0.05, "betas": [0.9, 0.95]}},
        "scheduler": {"type": "WarmupDecayLR", "params": auto | {"warmup_num_steps": 2, "warmup_type": "linear"}},
    }
    expected = [[pytest.approx(rate)] * 2 for rate in (0, 0, 0.01, 0.02, 0.015, 0.01)]
    assert run(rates_of_groups, ZERO[1], config)[0] == expected


def clip(strategy):
    model, trainer = Model(), make_trainer(strategy, settings={"config": {"gradient_clipping": 0.5}})
    trainer.fit(model)
    assert trainer.gradient_clip_val is None
    with pytest.raises(ValueError, match=r"gradient_clipping=0.5, which conflicts with Trainer\(gradient_clip_val=2"):
        fit(strategy, settings={"config": {"gradient_clipping": 0.5}}, gradient_clip_val=2)
    return snapshot(model.net)


def test_the_config_clips_where_the_trainer_says_nothing(run):
    assert_matches(train(Recipe(clip=0.5)), run(clip, ZERO[1]))


class ByHand(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


def refuse(strategy, config, model, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(strategy, settings={"config": config}).fit(model)
    assert model.global_step == 0 and "configure_optimizers" not in vars(model)


def optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


@pytest.mark.parametrize(
    ("config", "model", "message"),
    [
        (optimizer("SGD", lr=0.5), Model(), "lr=0.5, which conflicts with the SGD's lr=0.1"),
        (optimizer("Adam"), Model(Recipe("Adam")), 'decoupled weight decay.*"adam_w_mode": false'),
        (optimizer("Adam", adam_w_mode=False), Model(Recipe("AdamW")), "L2 weight decay"),
        (optimizer("AdamW", bias_correction=False), Model(Recipe("AdamW")), "bias_correction=False, which conflicts"),
        (scheduler("WarmupLR", warmup_num_steps=5), Model(Recipe(one_cycle=True)), "conflicts with the OneCycleLR"),
        (scheduler("WarmupLR", warmup_num_steps=5), ByHand(), "manual optimization"),
        (scheduler("WarmupDecayLR", warmup_num_steps="auto"), Model(), 'warmup_num_steps="auto", and neither'),
        (scheduler("OneCycle", cycle_min_lr=0.1), Model(), "not valid for OneCycle.*cycle_max_lr"),
        (ALL_AUTO, WithoutOptimizer(), 'lr="auto", and the module gives no optimizer'),
        (optimizer("SGD", lr=None), WithoutOptimizer(), 'lr="auto", and the module gives no optimizer'),
        (scheduler("WarmupDecayLR", warmup_num_steps=None, total_num_steps=9), Model(), 'steps="auto", and neither'),
        (optimizer("Lamb", lr=0.1), WithoutOptimizer(), "Lamb.*Return the optimizer from `configure_optimizers`"),
    ],
)
def test_a_conflict_or_an_open_value_is_an_error_before_training(run, config, model, message):
    run(refuse, ZERO[0], config, model, message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (optimizer("OneBitAdam", cuda_aware=True), "DeepSpeed removed it. Write 'Adam'"),
        ({"zero_optimization": {"zero_hpz_partition_size": 8}}, "size=8 is not available. Remove it, or write 1"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "not available. Remove it, or write false"),
        (optimizer("Adma"), "optimizer.type='Adma' is not valid.*'AdamW'"),
        (optimizer("Adam", weight_decai=1), "Did you mean 'weight_decay'"),
        (optimizer("Adam", max_grad_norm=1), "Use gradient_clipping"),
        (optimizer("Adam", betas=[0.9, 2]), "not valid for Adam: Invalid beta"),
        (optimizer("Adam", lr="0,1"), "optimizer.params.lr='0,1' is not valid"),
        ({"optimizer": "Adam"}, "optimizer must be a dict"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "Move it into 'params'"),
        (scheduler("WarmupLR", warmup_type="cubic"), "'log', 'linear'"),
        (scheduler("WarmupLR", warmup_num_steps=0.1), "whole number"),
    ],
)
def test_a_wrong_section_is_an_error_at_once(config, message):
    with pytest.raises(ValueError, match=message):
        StokeDeepSpeedStrategy(config=config)


@pytest.mark.parametrize("offload", [{"cpu_offload": True}, {"offload_optimizer": True}])
def test_older_spellings(offload):
    strategy = StokeDeepSpeedStrategy(
        config={"zero_optimization": {"stage": 2, **offload}, "bfloat16": {"enabled": True}}
    )
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    assert strategy.config == {"zero_optimization": zero, "bf16": {"enabled": True}}


def test_a_file_may_list_features_that_it_leaves_off():
    zero = {
        "stage": 3,
        "max_live_parameters": 3e7,
        "offload_optimizer": {"device": "cpu", "ratio": 1.0},
        "zero_hpz_partition_size": 1,
        **dict.fromkeys(("memory_efficient_linear", "zero_quantized_weights", "zero_quantized_gradients"), False),
    }
    with pytest.warns(UserWarning, match=r"no effect here: checkpoint\.$"):
        strategy = StokeDeepSpeedStrategy(config={"zero_optimization": zero, "checkpoint": {"tag_validation": "Warn"}})
    kept = {"stage": 3, "stage3_max_live_parameters": 3e7, "offload_optimizer": {"device": "cpu"}}
    assert strategy.config == {"zero_optimization": kept}
