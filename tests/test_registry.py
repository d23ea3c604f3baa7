"""Names, pairs and settings are checked when the Trainer is built."""

import re
import sys
from contextlib import nullcontext
from datetime import timedelta
from itertools import product

import lightning as L
import pytest
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy, StrategyRegistry

import stoke_lightning as stoke
from stoke_lightning import callbacks, registry
from tests.support import scripts
from tests.support.training import CLASSES


def trainer(**arguments):
    return L.Trainer(accelerator="cpu", logger=False, **arguments)


@pytest.mark.parametrize("name", CLASSES)
def test_strategy_names_in_any_case(name):
    assert type(trainer(strategy=name.upper()).strategy) is CLASSES[name]
    assert name in StrategyRegistry.available_strategies()


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        *[(None, "32-true"), (32, "32-true"), ("64", "64-true"), ("BF16-True", "bf16-true"), ("16-mixed", "stoke_amp")],
        *[("bf16-mixed", "stoke_bf16"), ("Stoke_APEX", "stoke_apex_o1"), (" stoke_apex_O2", "stoke_apex_o2")],
    ],
)
def test_precision_names(flag, name):
    assert trainer(strategy="stoke_ddp", precision=flag).precision_plugin.name == name


def test_classes_as_plugins():
    plugin = stoke.StokeApexPrecision("O2")
    for arguments in ({"plugins": [plugin]}, {"plugins": plugin}, {"precision": plugin}):
        assert trainer(strategy=stoke.StokeOSSStrategy(), **arguments).precision_plugin is plugin


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "stoke_oss_sdp"}, "strategy='stoke_oss_sdp' is not known. Did you mean 'stoke_oss_sddp'"),
        ({"strategy": "stoke-ddp"}, "Did you mean 'stoke_ddp'"),
        ({"strategy": "stoke_amp"}, "That is a precision: pass precision='stoke_amp'"),
        ({"precision": "stoke_apex_02"}, "precision='stoke_apex_02' is not known. Did you mean 'stoke_apex_o2'"),
        ({"strategy": "stoke_ddp", "precision": "apex"}, "precision='apex' is not available.*stoke_apex"),
        ({"strategy": "stoke_ddp", "precision": "transformer-engine"}, "'transformer-engine' is not.*stoke_bf16"),
        ({"strategy": "stoke_single", "devices": 2}, "one device.*devices=2.*'stoke_ddp'"),
        ({"strategy": "stoke_oss", "plugins": MixedPrecision("bf16-mixed", "cpu")}, "Pass precision='bf16-mixed'"),
        ({"precision": "stoke_amp", "plugins": stoke.StokeBF16Precision()}, "Both precision='stoke_amp' and"),
        ({"strategy": ModelParallelStrategy(), "precision": "stoke_amp"}, "under ModelParallelStrategy.*stoke_ddp"),
        ({"strategy": stoke.StokeOSSStrategy(broadcast_fp16=True), "precision": "bf16-true"}, "broadcast_fp16=True"),
        ({"strategy": "stoke_deepspeed_zero2", "precision": "64"}, "'stoke_deepspeed_zero2' cannot.*fp32 at most"),
        ({"strategy": stoke.StokeFSDPStrategy(shard_group_size=2), "devices": 3}, "must divide the number of ranks, 3"),
        ({"strategy": stoke.StokeFSDPStrategy(compute_dtype="fp16")}, "needs loss scaling.*'stoke_amp'"),
        ({"strategy": stoke.StokeFSDPStrategy(compute_dtype="bf16"), "precision": "16-true"}, "chooses the type"),
        ({"strategy": stoke.StokeFSDPStrategy(buffer_dtype="bf16")}, "Pass compute_dtype too"),
        ({"strategy": stoke.StokeFairScaleFSDPStrategy(gradient_predivide_factor=4), "devices": 2}, "mean over 2"),
        ({"strategy": stoke.StokeHorovodStrategy(compression=True), "precision": "bf16-true"}, "compression=True"),
        # What is not ours keeps Lightning's own message.
        ({"strategy": "nonsense"}, "You selected an invalid strategy name"),
        ({"precision": "nonsense"}, "Precision 'nonsense' is invalid"),
    ],
)
def test_wrong_names_and_pairs(arguments, message):
    with pytest.raises(ValueError, match=message):
        trainer(**arguments)


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (stoke.StokeSingleStrategy, {"timeout": 3}, "no setting 'timeout'.*clip_norm_type"),
        (stoke.StokeSingleStrategy, {"clip_norm_type": 0}, "above 0, or inf"),
        (stoke.StokeDDPStrategy, {"bucket_cap": 1}, "Did you mean 'bucket_cap_mb'"),
        (stoke.StokeDDPStrategy, {"broadcast_fp16": True}, "StokeDDPStrategy has no setting 'broadcast_fp16'"),
        (stoke.StokeDDPStrategy, {"static_graph": "no"}, "static_graph='no' is not valid: pass True or False"),
        (stoke.StokeDDPStrategy, {"timeout": timedelta(0)}, "timeout=0.0 is not valid"),
        (stoke.StokeDDPStrategy, {"process_group_backend": "glue"}, "'glue' is not one.*'gloo'"),
        (stoke.StokeDDPStrategy, {"main_port": 70000}, "from 1 to 65535"),
        (stoke.StokeDDPStrategy, {"init_method": "localhost"}, "tcp://"),
        (stoke.StokeDDPStrategy, {"init_method": "file:///a", "main_port": 1}, "no effect"),
        (stoke.StokeDDPStrategy, {"start_method": "forkserver"}, "'popen'.*'spawn'"),
        (stoke.StokeDDPStrategy, {"process_group_kwargs": {"rank": 1}}, "cannot hold 'rank'.*pg_options"),
        (stoke.StokeDDPStrategy, {"ddp_kwargs": {"init_sinc": False}}, "Did you mean 'init_sync'"),
        (stoke.StokeDDPStrategy, {"ddp_kwargs": {"static_graph": True}}, "strategy's own setting"),
        (stoke.StokeDDPStrategy, {"auto_mpi_discovery": True}, "MPIEnvironment"),
        (stoke.StokeDDPStrategy, {"convert_to_sync_batch_norm": True}, r"Trainer\(sync_batchnorm=True\)"),
        (stoke.StokeOSSStrategy, {"force_broadcast_object": True}, "'force_broadcast_object'. It is retired"),
        (stoke.StokeOSSSDDPStrategy, {"bucket_cap_mb": 1}, "no setting 'bucket_cap_mb'.*reduce_buffer_size"),
        (stoke.StokeOSSSDDPStrategy, {"reduce_buffer_size": 1.5}, "whole number"),
        (stoke.StokeOSSSDDPStrategy, {"reduce_buffer_size": 8, "reduce_fp16": True}, "reduce_buffer_size=0"),
        (stoke.StokeFSDPStrategy, {"reduce_dtype": "int8"}, "'bfloat16', 'float16', 'float32'"),
        (stoke.StokeFSDPStrategy, {"units": 3}, "units=.*3.* is not valid"),
        (stoke.StokeFSDPStrategy, {"staging_dir": "/no/such/folder"}, "a folder that exists"),
        (stoke.StokeFairScaleFSDPStrategy, {"fp32_reduce_scatter": True}, "use reduce_dtype='float32'"),
        (stoke.StokeFairScaleFSDPStrategy, {"gradient_postdivide_factor": 0.5}, "from 1 up"),
        (stoke.StokeHorovodStrategy, {"op": "adasum"}, "MPI.*op='Average'"),
        (stoke.StokeHorovodStrategy, {"op": "sum", "gradient_predivide_factor": 2}, "'Sum' has none"),
        (stoke.StokeDeepSpeedStrategy, {"stage": 4}, "from 0 to 3"),
        (stoke.StokeDeepSpeedStrategy, {"offload_optimizer": "cpu"}, "no effect at stage=0"),
        (stoke.StokeDeepSpeedStrategy, {"stage": 2, "offload_parameters": "cpu"}, "no effect at stage=2"),
        (stoke.StokeDeepSpeedStrategy, {"stage": 2, "max_live_parameters": 5}, "no effect at stage=2"),
        (stoke.StokeDeepSpeedStrategy, {"stage": 1, "units": "Linear"}, "no effect at stage=1"),
        (stoke.StokeDeepSpeedStrategy, {"stage": 3, "offload_optimizer": "NVMe"}, "not available.*Pass 'cpu'"),
        (stoke.StokeDeepSpeedStrategy, {"progressive_layer_drop": {}}, "DeepSpeed removed it"),
        (stoke.StokeDeepSpeedPrecision, {"loss_scale": 8, "hysteresis": 2}, "no effect"),
        (stoke.StokeAMPPrecision, {"growth_factor": 1}, "above 1"),
        (stoke.StokeAMPPrecision, {"init_scale": "nan"}, "init_scale='nan'"),
        (stoke.StokeAMPPrecision, {"init_scale": 2, "min_scale": 4}, "outside"),
        (stoke.StokeAMPPrecision, {"min_scale": 8, "max_scale": 4}, "min_scale=8.0 is above"),
        (stoke.StokeAMPPrecision, {"static_scale": 8, "growth_interval": 5}, "no effect"),
        (stoke.StokeBF16Precision, {"init_scale": 8}, "no setting 'init_scale'"),
        (stoke.StokeApexPrecision, {"opt_level": "02"}, "'O0', 'O1', 'O2', 'O3'"),
        (stoke.StokeApexPrecision, {"master_weights": True}, "master_weights=True has no meaning.*'O2'"),
        (stoke.StokeApexPrecision, {"keep_batchnorm_fp32": "True"}, "keep_batchnorm_fp32='True' has no meaning"),
        (stoke.StokeApexPrecision, {"cast_model_type": "half"}, "opt_level='O2'"),
        (stoke.StokeApexPrecision, {"loss_scale": "auto"}, "'dynamic' or a number"),
        (stoke.StokeApexPrecision, {"opt_level": "O3", "min_loss_scale": 2}, "loss_scale='dynamic'"),
        (stoke.StokeApexPrecision, {"cast_model_outputs": "int8"}, "'float32'"),
        (stoke.StokeDDPStrategy, {"ddp_kwargs": 5}, "ddp_kwargs=5 is not valid: pass a dict"),
        (callbacks.SyncedLoss, {"names": None}, "names=None is not valid"),
        (callbacks.SyncedLoss, {"log_prefix": None}, "log_prefix=None is not valid"),
        (callbacks.WeightEMA, {"use_for": None}, "use_for=None is not valid"),
        (callbacks.EMALoss, {"weight": 0}, "weight=0 is not valid"),
        (callbacks.SyncedLoss, {"per": "epoch"}, "'batch', 'window'"),
        (callbacks.SyncedLoss, {"ranks": "some"}, "a list of ranks or 'all'"),
        (callbacks.WeightEMA, {"decay": 1}, "below 1"),
        (callbacks.ParameterCount, {"unit": "dozen"}, "'million'"),
        (callbacks.CheckpointExtras, {"extras": [1]}, "needs a dict"),
    ],
)
def test_wrong_settings(cls, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cls(**settings)


def test_a_subclass_may_add_settings():
    class Mine(stoke.StokeOSSStrategy):
        def __init__(self, level=1, **kwargs):
            super().__init__(**kwargs)

    assert not Mine(level=2, no_sync=False).no_sync


@pytest.mark.parametrize(
    ("strategy", "package", "command"),
    [
        ("stoke_oss_sddp", "fairscale", "pip install fairscale"),
        ("stoke_fairscale_fsdp", "fairscale", "pip install fairscale"),
        ("stoke_horovod", "horovod", "python -m stoke_lightning.build_horovod"),
        ("stoke_deepspeed", "deepspeed", 'pip install "deepspeed'),
        ("stoke_xla", "torch_xla", 'pip install "torch-xla'),
    ],
)
def test_a_missing_engine_says_how_to_install_it(monkeypatch, strategy, package, command):
    monkeypatch.setitem(sys.modules, package, None)  # how Python marks a module as absent
    with pytest.raises(ModuleNotFoundError, match=f"'{strategy}' needs {package}.*{command}"):
        trainer(strategy=strategy)


def test_the_docs_table_of_pairs_is_the_registrys_and_the_trainers():
    text = (scripts.ROOT / "docs/precisions.md").read_text().split("## Pairs")[1].split("\n## ")[0]
    header, _, *rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    table = {
        (strategy, precision): cell.strip()
        for row in rows
        for column, cell in zip(header[1:], row[1:], strict=True)
        for strategy, precision in product(re.findall("`(.+?)`", column), re.findall("`(.+?)`", row[0]))
    }
    pairs = product(registry.STRATEGIES, [*registry.PRECISIONS, *registry.LIGHTNING_PRECISIONS])
    assert table == {pair: "no" if pair in registry.REFUSED_PAIRS else "yes" for pair in pairs}
    for (strategy, precision), allowed in table.items():
        if strategy == "stoke_xla":  # tests/xla builds these Trainers, where torch-xla is installed
            continue
        with nullcontext() if allowed == "yes" else pytest.raises(ValueError, match="cannot run with precision"):
            trainer(strategy=strategy, precision=precision)


def test_the_docs_list_every_name_and_setting():
    from stoke_lightning.utils.settings import _settings_of

    docs = "".join(path.read_text() for path in (scripts.ROOT / "docs").glob("*.md"))
    words = set(re.findall(r"\w[\w-]*", " ".join(re.findall(r"`([^`\n]+)`", docs))))
    modules = stoke, callbacks, stoke.data
    classes = [getattr(module, name) for module in modules for name in module.__all__ if name[0].isupper()]
    wanted = {*registry.STRATEGIES, *registry.PRECISIONS, *registry.LIGHTNING_PRECISIONS}
    wanted |= {name for cls in classes for name in (cls.__name__, *_settings_of(cls))}
    wanted |= {name for module in modules for name in module.__all__}
    assert wanted - words == set()


def test_one_table_lists_every_callback():
    table = (scripts.ROOT / "docs/callbacks.md").read_text().split("\n## ")[0]
    assert {name for name in callbacks.__all__ if f"`{name}`" not in table} == {"PerfData", "register_global_callback"}
