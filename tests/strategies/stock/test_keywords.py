"""The keyword arguments of Lightning's `DDPStrategy`, `FSDPStrategy` and `DeepSpeedStrategy`, on our classes."""

import inspect
import json
import warnings
from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    wrap,
)
from torch.nn.parallel import DistributedDataParallel

import stoke_lightning as stoke
from stoke_lightning import StokeDDPStrategy, StokeDeepSpeedStrategy, StokeFSDPStrategy
from stoke_lightning.engines.units.choice import choose_blocks
from tests.support.oracle import Net, Recipe, snapshot, train
from tests.support.runs.settings import rounding
from tests.support.scripts import ROOT
from tests.support.snippets import run_page
from tests.support.training import SHARDED_WEIGHTS, Model, assert_matches, assert_plain, held_of, make_trainer

OURS = {
    DDPStrategy: StokeDDPStrategy,
    DistributedDataParallel: StokeDDPStrategy,
    FSDPStrategy: StokeFSDPStrategy,
    FullyShardedDataParallel: StokeFSDPStrategy,
    DeepSpeedStrategy: StokeDeepSpeedStrategy,
}
DEFAULTS = {
    (theirs, name): parameter.default
    for theirs in OURS
    for name, parameter in inspect.signature(theirs).parameters.items()
    if parameter.default is not parameter.empty
}
OTHER_VALUES = {
    "accelerator": CPUAccelerator(),
    "parallel_devices": [torch.device("cpu")],
    "cluster_environment": LightningEnvironment(),
    "checkpoint_io": TorchCheckpointIO(),
    "precision_plugin": stoke.StokeBF16Precision(),
    "process_group_backend": "gloo",
    "timeout": timedelta(seconds=5),
    "start_method": "spawn",
    "ddp_comm_state": "a state",
    "ddp_comm_hook": default_hooks.bf16_compress_hook,
    "ddp_comm_wrapper": default_hooks.fp16_compress_wrapper,
    "broadcast_buffers": False,
    "cpu_offload": CPUOffload(offload_params=True),
    "mixed_precision": MixedPrecision(torch.bfloat16),
    **dict.fromkeys(("auto_wrap_policy", "activation_checkpointing_policy"), frozenset([nn.Linear])),
    "activation_checkpointing": [nn.Linear],
    "sharding_strategy": "SHARD_GRAD_OP",
    "state_dict_type": "sharded",
    "device_mesh": (2, 2),
    "backward_prefetch": BackwardPrefetch.BACKWARD_POST,
    **dict.fromkeys(("remote_device", "offload_params_device", "offload_optimizer_device"), "nvme"),
    "stage": 1,
    "config": {"steps_per_print": 3},
}
# What a keyword needs beside it.
BESIDE = {
    **{name: {"ddp_comm_hook": default_hooks.allreduce_hook} for name in ("ddp_comm_state", "ddp_comm_wrapper")},
    **{name: {"stage": 3} for name in ("offload_optimizer", "offload_parameters")},
    **{name: {"stage": 2} for name in ("contiguous_gradients", "overlap_comm", "reduce_scatter")},
    "pin_memory": {"stage": 2, "offload_optimizer": True},
}
# Both of its values describe what happens here.
EITHER_WAY = {"load_full_weights"}


def outcome(cls, settings):
    """The strategy's state, or what it says."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            strategy = cls(**settings)
        except (ValueError, UserWarning) as answer:
            return str(answer)
    plain = (bool, int, float, str, dict, tuple, list, torch.dtype, type(None))
    state = {name: value if isinstance(value, plain) else type(value) for name, value in vars(strategy).items()}
    return state | {"group": vars(strategy.group_settings)}


@pytest.mark.parametrize(("theirs", "name"), DEFAULTS, ids=lambda value: getattr(value, "__name__", value))
def test_each_keyword_changes_the_strategy_or_says_why_not(theirs, name):
    default, beside = DEFAULTS[theirs, name], BESIDE.get(name, {})
    other = OTHER_VALUES.get(name, not default if isinstance(default, bool) else 3)
    usual, changed = (outcome(OURS[theirs], {**beside, name: value}) for value in (default, other))
    if name == "broadcast_buffers" and default is None:  # torch's own way to tell that it was not given
        usual = outcome(OURS[theirs], {})
    if theirs.__module__.startswith("lightning."):
        assert isinstance(usual, dict), "Lightning's default is accepted without a word"
    if isinstance(changed, str):
        assert changed.startswith(name) and (" has no meaning here: " in changed or " has no effect here: " in changed)
        assert f"`{name}`" in (ROOT / "docs/from-lightning.md").read_text()
    else:
        assert (changed == usual) == (name in EITHER_WAY)


def make(cls, settings, **arguments):
    return L.Trainer(strategy=cls(**settings), **{"accelerator": "cpu", "devices": 2, "logger": False, **arguments})


FSDP, DDP, ZERO = StokeFSDPStrategy, StokeDDPStrategy, StokeDeepSpeedStrategy


@pytest.mark.parametrize(
    ("cls", "settings", "arguments", "message"),
    [
        (FSDP, {"auto_wrap_policy": ["Linear"]}, {}, "pass a set of module classes.*`units` takes names"),
        (FSDP, {"auto_wrap_policy": {nn.Linear}, "units": "Linear"}, {}, "Both units and auto_wrap_policy"),
        (FSDP, {"activation_checkpointing_policy": {nn.Linear}, "activation_checkpointing": True}, {}, "Pass one"),
        (FSDP, {"sharding_strategy": "ZERO2"}, {}, "pass one of 'FULL_SHARD'"),
        (FSDP, {"sharding_strategy": "shard_grad_op", "reshard_after_forward": True}, {}, "conflicts"),
        (FSDP, {"sharding_strategy": "NO_SHARD", "device_mesh": (1, 2)}, {}, "means shard_group_size=1"),
        (FSDP, {"sharding_strategy": "FULL_SHARD", "device_mesh": (2, 1)}, {}, "Pass 'HYBRID_SHARD'"),
        (FSDP, {"device_mesh": (2, 2)}, {}, "must be the number of ranks, 2"),
        (FSDP, {"device_mesh": (2,)}, {}, "replication size, sharding size"),
        (FSDP, {"cpu_offload": {"offload": True}}, {}, "pass torch's CPUOffload"),
        (FSDP, {"mixed_precision": True}, {}, "pass torch's MixedPrecision"),
        (FSDP, {"mixed_precision": MixedPrecision(keep_low_precision_grads=True)}, {}, "fp32 masters"),
        (FSDP, {"mixed_precision": MixedPrecision(torch.half), "compute_dtype": "bf16"}, {}, "conflicts"),
        (FSDP, {"mixed_precision": MixedPrecision(torch.half)}, {}, "needs loss scaling.*come from mixed_precision"),
        (FSDP, {"state_dict_type": "sharded"}, {"plugins": stoke.StokeCheckpointIO()}, r"IO\(format='folder'\)"),
        (FSDP, {"state_dict_type": "sharded", "checkpoint_io": TorchCheckpointIO()}, {}, "plugin TorchCheckpointIO"),
        (DDP, {"ddp_comm_wrapper": default_hooks.fp16_compress_wrapper}, {}, "ddp_comm_hook=None is not valid"),
        (
            DDP,
            {
                "ddp_comm_hook": post_localSGD_hook.post_localSGD_hook,
                "ddp_comm_state": post_localSGD_hook.PostLocalSGDState(None, None, 5),
            },
            {},
            "Post-local SGD has no meaning",
        ),
        (DDP, {"init_sync": False, "ddp_kwargs": {"init_sync": True}}, {}, "both as a keyword and in ddp_kwargs"),
        (DDP, {"accelerator": "cpu"}, {}, "pass an instance of Accelerator"),
        (ZERO, {"offload_optimizer": True}, {}, "pass stage=2, which is the default of Lightning's"),
        (ZERO, {"zero_optimization": False, "stage": 2}, {}, "means stage=0"),
        (ZERO, {"stage": 2, "pin_memory": True}, {}, "without offloading"),
        (ZERO, {"overlap_comm": True}, {}, "overlap_comm has no effect at stage=0"),
        (ZERO, {"hysteresis": 3, "config": {"fp16": {"hysteresis": 2}}}, {}, "conflicts with hysteresis=3"),
        (ZERO, {"hysteresis": 3, "loss_scale": 8}, {}, "fixes the scale"),
        (ZERO, {"hysteresis": 3}, {"precision": "bf16-mixed"}, r"\['hysteresis'\]. Pass precision='stoke_deepspeed'"),
    ],
)
def test_values_that_are_wrong_or_in_conflict(cls, settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(cls, settings, **arguments)


def test_plugins_that_a_strategy_brings_reach_the_trainer():
    names = ("accelerator", "cluster_environment", "checkpoint_io", "precision_plugin")
    given = {name: OTHER_VALUES[name] for name in names}
    trainer = L.Trainer(strategy=FSDP(**given), logger=False)
    assert {name: getattr(trainer.strategy, name) for name in given} == given
    assert trainer.precision == "bf16-mixed"
    # Lightning refuses them beside an accelerator object.
    assert L.Trainer(strategy=FSDP(parallel_devices=[torch.device("cpu")] * 3), logger=False).world_size == 3


def test_deepspeeds_keywords_are_keys_of_its_config(tmp_path, monkeypatch):
    settings = {"zero_optimization": True, "offload_optimizer": True, "pin_memory": True, "overlap_comm": False}
    trainer = make(ZERO, settings | {"initial_scale_power": 5, "cpu_checkpointing": True}, precision="stoke_deepspeed")
    config = {
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": False,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
        "fp16": {"initial_scale_power": 5},
        "activation_checkpointing": {"cpu_checkpointing": True},
    }
    assert (trainer.strategy.config, trainer.scaler.get_scale()) == (config, 32)
    (tmp_path / "ds.json").write_text(json.dumps(config))
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", str(tmp_path / "ds.json"))
    assert make_trainer("stoke_deepspeed").strategy.config == config


LAYERS = ["features", "hidden.0", "hidden.2", "head"]


@pytest.mark.parametrize(
    ("policy", "names"),
    [
        ({nn.Linear}, LAYERS),
        (wrap.ModuleWrapPolicy([nn.Sequential, nn.Tanh]), ["hidden"]),
        (wrap.CustomPolicy(lambda module: getattr(module, "out_features", 0) == 17), ["hidden.0"]),
        (partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={nn.Linear}), LAYERS),
        (partial(wrap.size_based_auto_wrap_policy, min_num_params=200), ["hidden.0", "hidden.2"]),
        (partial(wrap.size_based_auto_wrap_policy, min_num_params=236), ["hidden.0"]),
        (partial(wrap.size_based_auto_wrap_policy, min_num_params=300), ["hidden"]),
    ],
)
def test_a_policy_chooses_what_torch_would_wrap(policy, names):
    net = Net()
    assert choose_blocks(net, FSDP(auto_wrap_policy=policy).units) == [net.get_submodule(name) for name in names]


def test_a_policy_takes_subclasses_and_only_modules_that_are_called():
    net = nn.ModuleList([type("Mine", (nn.Linear,), {})(2, 2), nn.ModuleList([nn.MultiheadAttention(2, 1)])])
    assert choose_blocks(net, FSDP(auto_wrap_policy={nn.Linear, nn.ModuleList}).units) == [net[0]]
    with pytest.warns(UserWarning, match="auto_wrap_policy chooses none"):
        assert choose_blocks(net, FSDP(auto_wrap_policy=wrap.size_based_auto_wrap_policy).units) == []
    with pytest.raises(ValueError, match=r"its own \['cpu_offload'\]"):
        choose_blocks(net, FSDP(auto_wrap_policy=wrap.CustomPolicy(lambda _: {"cpu_offload": None})).units)


class Looks(Model):
    """At the first step."""

    def on_train_start(self):
        self.calls = []
        for name in ("features", "hidden.1"):
            self.net.get_submodule(name).register_forward_pre_hook(lambda *_, name=name: self.calls.append(name))

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 0:
            engine = self.trainer.strategy.engine
            self.seen = {
                "calls": list(self.calls),
                "units": len(engine.units),
                "held": held_of(self.net.features.weight).numel(),
                "reshards": hasattr(engine, "_traffic") and engine._traffic.reshards,
            }


def look(strategy, settings, precision=None):
    model = Looks()
    make_trainer(strategy, precision, settings=settings).fit(model)
    assert "forward" not in vars(model.net.hidden)
    return snapshot(model.net), model.seen


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS)
def test_units_and_checkpointed_modules_follow_their_own_policies(run, strategy):
    settings = {"auto_wrap_policy": {nn.Linear}, "activation_checkpointing_policy": {nn.Sequential}}
    states, seen = zip(*run(look, strategy, settings), strict=True)
    assert_matches(train(Recipe()), states)
    assert (seen[0]["units"], seen[0]["calls"]) == (5, ["features", "hidden.1", "hidden.1"])


def look_on_a_mesh(_, shape):
    return look("stoke_fsdp", {"device_mesh": init_device_mesh("cpu", shape)})


@pytest.mark.parametrize(
    ("settings", "held", "reshards"),
    [
        ({"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP, "cpu_offload": CPUOffload(True)}, 46, False),
        ({"sharding_strategy": "NO_SHARD"}, 91, True),
        ({"sharding_strategy": "HYBRID_SHARD"}, 46, True),
        ({"sharding_strategy": "_HYBRID_SHARD_ZERO2", "device_mesh": (2, 1)}, 91, False),
    ],
)
def test_sharding_strategies(run, settings, held, reshards):
    states, seen = zip(*run(look, "stoke_fsdp", settings), strict=True)
    assert_matches(train(Recipe()), states)
    assert (seen[0]["held"], seen[0]["reshards"]) == (held, reshards)


@pytest.mark.all_variants_only
def test_a_device_mesh_gives_its_shape(run):
    assert [seen["held"] for _, seen in run(look_on_a_mesh, "stoke_fsdp", (2, 1))] == [91, 91]


def test_hybrid_sharding_keeps_within_a_machine():
    sizes = [
        make(FSDP, {"sharding_strategy": name}, num_nodes=3).strategy._group_size()
        for name in ("HYBRID_SHARD", "FULL_SHARD")
    ]
    assert sizes == [2, 6]


class SeesTypes(Model):
    def training_step(self, batch):
        self.types = self.net.features.weight.dtype, self.net.shift.dtype
        return super().training_step(batch)


def types(strategy, settings):
    model = SeesTypes()
    make_trainer(strategy, "bf16-mixed", settings=settings).fit(model)
    assert_plain(model)
    return snapshot(model.net), model.types


def test_mixed_precision_sets_the_types(run):
    policy = MixedPrecision(torch.bfloat16, torch.float32, torch.bfloat16)
    assert FSDP(mixed_precision=policy).reduce_dtype == torch.float32
    states, seen = zip(*run(types, "stoke_fsdp", {"mixed_precision": policy}), strict=True)
    assert seen[0] == (torch.bfloat16, torch.bfloat16)
    assert_matches(train(Recipe()), states, "stoke_deepspeed_bf16")
    make(FSDP, {"mixed_precision": MixedPrecision(torch.float32, torch.float32, torch.float32)})


def save_and_resume(strategy, settings, path):
    trainer = make_trainer(strategy, settings=settings, max_epochs=1)
    trainer.fit(Model())
    trainer.save_checkpoint(path)
    model = Model()
    make_trainer(strategy, settings=settings).fit(model, ckpt_path=path)
    return snapshot(model.net)


def test_a_sharded_state_dict_is_a_folder(run, tmp_path):
    states = run(save_and_resume, "stoke_fsdp", {"state_dict_type": "sharded"}, tmp_path / "a.ckpt")
    assert_matches(train(Recipe()), states)
    assert (tmp_path / "a.ckpt").is_dir()
    plugin = stoke.StokeCheckpointIO("folder", asynchronous=True)
    assert make(FSDP, {"state_dict_type": "sharded"}, plugins=plugin).strategy.checkpoint_io is plugin


def test_frozen_parameters_are_left_out(run, tmp_path):
    states = run(save_and_resume, "stoke_deepspeed_zero2", {"exclude_frozen_parameters": True}, tmp_path / "a.ckpt")
    assert_matches(train(Recipe()), states)
    saved = torch.load(tmp_path / "a.ckpt")["state_dict"]
    assert "net.hidden.0.weight" in saved and "net.hidden.0.bias" not in saved


def counting_hook(counts, bucket):
    counts.append(bucket.index())
    return default_hooks.allreduce_hook(None, bucket)


def with_a_hook(strategy):
    counts = []
    wrapper = default_hooks.fp16_compress_wrapper
    state, rounded = rounding(
        strategy, {"ddp_comm_hook": counting_hook, "ddp_comm_state": counts, "ddp_comm_wrapper": wrapper}
    )
    return state, rounded["grads"], len(counts)


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_oss"])
def test_a_communication_hook_reduces_each_step(run, strategy):
    states, rounded, counts = zip(*run(with_a_hook, strategy), strict=True)
    assert (rounded, counts) == ((True, True), (12, 12))
    assert_matches(train(Recipe()), states, "stoke_amp")


def test_a_config_for_lightning_cli_needs_only_another_class_path():
    text = """
    accelerator: cpu
    logger: false
    strategy:
      class_path: stoke_lightning.StokeFSDPStrategy
      init_args:
        auto_wrap_policy: [torch.nn.Linear]
        activation_checkpointing_policy: [torch.nn.Sequential]
        sharding_strategy: _HYBRID_SHARD_ZERO2
        device_mesh: [1, 1]
        cpu_offload: true
        state_dict_type: sharded
    """
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(L.Trainer, "trainer")
    config = parser.parse_object({"trainer": yaml.safe_load(text)})
    strategy, net = parser.instantiate(parser.parse_string(parser.dump(config))).trainer.strategy, Net()
    assert choose_blocks(net, strategy.units) == [net.get_submodule(name) for name in LAYERS]
    assert choose_blocks(net, strategy.activation_checkpointing) == [net.hidden]
    assert (strategy.cpu_offload, strategy.reshard_after_forward) == (True, False)
    assert strategy.checkpoint_io.format == "folder"


def the_page(_):
    states = []

    def trainer(**arguments):
        return make_trainer(**arguments)

    model = Model()
    model.on_train_end = lambda: states.append(model.trainer.strategy.strategy_name)
    made = type("L", (), {"Trainer": staticmethod(trainer)})
    names = run_page("docs/from-lightning.md", L=made, Block=nn.Sequential)
    names["trainer"].fit(model)
    return snapshot(model.net), states


def test_the_snippets_of_the_page(run):
    states, names = zip(*run(the_page, "stoke_fsdp"), strict=True)
    assert names[0] == ["stoke_fsdp"]
    assert_matches(train(Recipe()), states, "stoke_bf16")
