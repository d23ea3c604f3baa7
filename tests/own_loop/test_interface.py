"""The flags, the config objects and the properties."""

import warnings
from dataclasses import fields, replace

import pytest
import torch

import stoke_lightning as stoke
from stoke_lightning.own_loop import backends
from stoke_lightning.own_loop.status import StokeStatus
from tests.support.logs import printed
from tests.support.oracle import Net
from tests.support.runs.own_loop import ADAM, BACKENDS, make, my_rows, train_on

Zero = stoke.DeepspeedZeROConfig


def mapped(backend, fp16, config):
    flags = BACKENDS[backend]
    sharding = tuple(flags.get(f"fairscale_{name}", False) for name in ("oss", "sddp", "fsdp"))
    rest = {"batch_size": 1, "grad_accum": 1, "grad_clip": None, "gpu": False, "sharding": sharding}
    status = StokeStatus(fp16=fp16, distributed=flags.get("distributed"), configs=[config], **rest)
    return backends.make_strategy(status), backends.make_precision(status), backends.make_placement(status)


def settings(*args):
    strategy, precision, placement = mapped(*args)
    plain = {key: value for key, value in vars(strategy).items() if " at 0x" not in repr(value)}
    return repr((plain, precision.scaler, precision.casting, placement))


def at_stage(stage):
    return lambda zero: stoke.DeepspeedConfig(zero_optimization=replace(zero, stage=zero.stage or stage))


def offloading(name):
    return lambda part: stoke.DeepspeedConfig(zero_optimization=Zero(stage=3, **{name: part}))


def within(name):
    return lambda part: stoke.DeepspeedConfig(**{name: part})


# For each config: flags that use it, and how it gets into `configs`.
USES = {
    stoke.AMPConfig: ("single", "amp", None),
    stoke.ApexConfig: ("ddp", "apex_O2", None),
    stoke.DDPConfig: ("ddp", None, None),
    stoke.FairscaleOSSConfig: ("sddp", None, None),
    stoke.FairscaleSDDPConfig: ("sddp", None, None),
    stoke.FairscaleFSDPConfig: ("fsdp", None, None),
    stoke.HorovodConfig: ("horovod", None, None),
    stoke.DeepspeedConfig: ("zero0", None, None),
    stoke.DeepspeedFP16Config: ("zero0", "deepspeed", within("fp16")),
    stoke.DeepspeedFlopsConfig: ("zero0", None, within("flops_profiler")),
    stoke.DeepspeedAIOConfig: ("zero0", None, within("aio")),
    stoke.DeepspeedActivationCheckpointingConfig: ("zero0", None, within("activation_checkpointing")),
    stoke.DeepspeedOffloadOptimizerConfig: ("zero3", None, offloading("offload_optimizer")),
    stoke.DeepspeedOffloadParamConfig: ("zero3", None, offloading("offload_param")),
    Zero: ("zero3", None, at_stage(3)),
}
OTHER_VALUES = {
    **dict.fromkeys(("cast_model_outputs", "buffer_dtype", "compute_dtype"), torch.bfloat16),
    **dict.fromkeys(("backend", "dist_backend"), stoke.BackendOptions.gloo),
    **{"backoff_factor": 0.25, "init_method": "tcp://127.0.0.1:1", "op": stoke.HorovodOps.Sum, "units": "Linear"},
    **{"device": stoke.OffloadDevice.none, "nvme_path": "/x", "output_file": "x", "move_grads_to_cpu": True},
    "activation_checkpointing": stoke.DeepspeedActivationCheckpointingConfig(profile=True),
    "aio": stoke.DeepspeedAIOConfig(queue_depth=2),
    "flops_profiler": stoke.DeepspeedFlopsConfig(),
    "fp16": stoke.DeepspeedFP16Config(),
    "progressive_layer_drop": stoke.DeepspeedPLDConfig(),
    "tensorboard": stoke.DeepspeedTensorboardConfig(),
    "zero_optimization": Zero(stage=2),
    "offload_optimizer": stoke.DeepspeedOffloadOptimizerConfig(),
    "offload_param": stoke.DeepspeedOffloadParamConfig(),
}
REFUSED = {"verbosity", "force_broadcast_object", "aio", "progressive_layer_drop", "tensorboard", "move_grads_to_cpu"}
REFUSED |= {"clear_autocast_cache", "disable_reshard_on_root", "force_input_to_fp32", "no_broadcast_optim_state"}
WARNED = {"disable_allgather", "fp16", "sparse_gradients", "wall_clock_breakdown", "grad_hook", "legacy_stage1"}
WARNED |= {"allgather_bucket_size", "allgather_partitions", "round_robin_gradients", "sub_group_size", "fast_init"}
WARNED |= {"stage3_gather_fp16_weights_on_model_save", "buffer_count", "buffer_size", "max_in_cpu", "nvme_path"}
WARNED |= {"pipeline", "pipeline_read", "pipeline_write"}


@pytest.mark.parametrize("kind", USES)
def test_each_field_changes_a_setting_or_is_named_in_an_error_or_a_warning(kind):
    backend, fp16, put = USES[kind]
    put = put or (lambda config: config)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        usual = settings(backend, fp16, put(kind()))
    for name in (field.name for field in fields(kind)):
        default = getattr(kind(), name)
        value = OTHER_VALUES.get(name) or (not default if isinstance(default, bool) else (default or 1) * 2)
        config = put(kind(**{name: 2 if name == "module_depth" else value}))
        if (
            name in REFUSED
            or kind is stoke.DeepspeedAIOConfig
            or (kind, name) == (stoke.FairscaleFSDPConfig, "verbose")
        ):
            with pytest.raises((TypeError, ValueError), match=f"{name}|aio"):
                mapped(backend, fp16, config)
        elif name in WARNED:
            with pytest.warns(UserWarning, match=name):
                mapped(backend, fp16, config)
        elif name != "verbose":  # DeepSpeed starts quietly either way
            assert settings(backend, fp16, config) != usual, name


def describe(backend):
    given = [stoke.FairscaleOSSConfig(broadcast_fp16=True), stoke.HorovodConfig(op="Sum")]
    with printed() as lines, make(backend, stoke.FP16Options.apex_O2, ADAM, configs=given, verbose="true") as run:
        train_on(run, my_rows(run, 1))
        run.barrier()
        run.reset_tracking()
        names = [name for name in dir(run) if name.startswith("is_") or name.endswith(("_config", "_size", "_loss"))]
        names += ["rank", "gpu", "fp16", "distributed", "oss", "sharded", "fully_sharded", "grad_accum", "grad_clip"]
        return lines, {name: value for name in names if not callable(value := getattr(run, name))}


def test_the_properties(on):
    (lines, _), (quiet, found) = on(describe, "oss")
    assert len(lines) == 1 and "stoke_oss with stoke_apex_o2 on cpu" in lines[0] and not quiet
    assert found == {
        **dict.fromkeys(("is_apex", "is_ddp", "oss"), True),
        **dict.fromkeys(("is_amp", "is_horovod", "is_deepspeed", "gpu", "sharded", "fully_sharded"), False),
        **dict.fromkeys(f"{name}_config" for name in ("amp", "deepspeed", "sddp", "fsdp", "horovod")),
        **{"apex_config": stoke.ApexConfig(max_loss_scale=1024), "ddp_config": stoke.DDPConfig()},
        **{"oss_config": stoke.FairscaleOSSConfig(True), "grad_clip": stoke.ClipGradNormConfig(0.5, 2)},
        **{"batch_size": 6, "effective_batch_size": 24, "world_size": 2, "rank": 1, "grad_accum": 2},
        **{"fp16": "apex_O2", "distributed": "ddp", "step_loss": 0, "ema_loss": 0},
    }


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": Net}, TypeError, "model must be a torch.nn.Module, and is of type type"),
        ({"optimizer": torch.optim.SGD(Net().parameters())}, TypeError, "optimizer must be.*of type SGD"),
        ({"optimizer": {"optimizer": "Adam"}}, TypeError, "'optimizer' is of type str"),
        ({"optimizer": {"optimizer": torch.optim.SGD, "lr": 1}}, TypeError, "optimizer_kwargs.*'lr'"),
        ({"optimizer": {"optimizer": torch.optim.LBFGS}}, ValueError, "LBFGS needs a closure"),
        ({"loss": "mse"}, TypeError, "loss must be a callable.*of type str"),
        ({"loss": [print, 3]}, TypeError, "of type int"),
        ({"loss": []}, TypeError, "of type list"),
        ({"loss": torch.nn.MSELoss}, TypeError, "the class MSELoss"),
        ({"grad_clip": 1.0}, TypeError, "ClipGradNormConfig, and is a float"),
        ({"configs": [stoke.AMPConfig]}, TypeError, "configs holds <class"),
        ({"fp16": "apex"}, ValueError, "'apex_O1', 'apex_O2'"),
        ({"fairscale_oss": True}, ValueError, "need distributed='ddp'"),
        ({"distributed": "ddp", "fairscale_sddp": True}, ValueError, "fairscale_oss=True too"),
        ({"distributed": "ddp", "fairscale_oss": True, "fairscale_fsdp": True}, ValueError, "shards everything"),
        ({"distributed": "ddp"}, RuntimeError, "no launcher started this process.*torchrun"),
        ({"info_rank": 1}, ValueError, "names no rank"),
        ({"grad_accum_steps": 0}, ValueError, "grad_accum_steps=0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        make("single", **arguments)


def misuse(backend):
    with make(backend) as run:
        with pytest.raises(TypeError, match="Every rank would load the same samples"):
            run.DataLoader(range(24), shuffle=True)
        with pytest.raises(RuntimeError, match=r"in use.*close\(\)"):
            make(backend, net=run.model_access)
        tokens, features, labels = my_rows(run, 1)[0]
        run.loss(run.model(tokens, features), labels)
    with pytest.raises(RuntimeError, match="is closed"):
        run.backward(run.loss(run.model(tokens, features), labels))
    return [param.shape for param in run.model_access.parameters()]


def test_misuse_is_named_and_a_closed_model_is_plain(on):
    assert on(misuse, "fsdp") == [[param.shape for param in Net().parameters()]] * 2


def test_the_helpers(tmp_path):
    with printed() as lines:
        stoke.unrolled_print(["a", "b"])
        stoke.unrolled_print(("a", "b"), single_line=True)
    assert lines == ["Stoke -- a", "Stoke -- b", "Stoke -- a, b"]
    stoke.make_folder(tmp_path / "a/b")
    stoke.make_folder(tmp_path / "a/b")
    layer = torch.nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    stoke.zero_optimizer_grads(torch.optim.SGD(layer.parameters()), horovod=True)
    assert (tmp_path / "a/b").is_dir() and layer.weight.grad is None
