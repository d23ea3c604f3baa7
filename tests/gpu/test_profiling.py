"""The profilers and flags on CUDA, where work is queued, and backward runs on another thread."""

import json
import time

import pytest
import torch
from lightning.fabric.utilities.throughput import get_available_flops
from torch.nn.attention import SDPBackend, sdpa_kernel

from stoke_lightning.callbacks.profiling.flops import FlopUtilization
from stoke_lightning.callbacks.profiling.op_profiler import OpProfiler
from stoke_lightning.callbacks.profiling.rate import RateProfiler
from stoke_lightning.callbacks.training.flags import ScopedTrainFlags
from tests.support.gpu import ForbidsWaits, GPUs
from tests.support.models.flops import NET_FLOPS, Attends, Layers
from tests.support.oracle import GLOBAL_BATCH, Recipe, snapshot, train
from tests.support.training import SHARDED, SHARDED_WEIGHTS, Model, assert_matches, make_trainer

pytestmark = pytest.mark.gpu
RECIPE = Recipe("AdamW", clip=0.5)


def fit(model, *callbacks, strategy="stoke_single", precision=None, recipe=None, settings=None, **arguments):
    arguments = {"accelerator": GPUs(), "callbacks": list(callbacks), **arguments}
    make_trainer(strategy, precision, recipe, settings, **arguments).fit(model)


def profile(strategy, forbid_waits):
    rate = RateProfiler(every_n_steps=7, batch_size_fn=lambda batch: (batch[2] >= 0).sum())
    model, flops = Model(RECIPE), FlopUtilization(1e12, every_n_steps=7)
    recomputes = strategy in SHARDED_WEIGHTS and not forbid_waits
    settings = {"units": ["Sequential"], "activation_checkpointing": True} if recomputes else None
    guards = [ForbidsWaits()] if forbid_waits else []
    fit(model, rate, flops, *guards, strategy=strategy, precision="stoke_bf16", recipe=RECIPE, settings=settings)
    return snapshot(model.net), (rate.total_count, flops.flops_per_sample)


@pytest.mark.parametrize(("size", "strategy"), [(s, n) for s in (1, 2) for n in ("stoke_ddp", *SHARDED)])
def test_counts_are_right_and_only_reports_wait_for_the_device(gpus, size, strategy):
    states, counts = zip(*gpus(size)(profile, strategy, forbid_waits=size == 1), strict=True)
    assert set(counts) == {(10 * GLOBAL_BATCH, NET_FLOPS)}
    assert_matches(train(RECIPE), states, "stoke_bf16")


class Queues(Model):
    """Leaves the device busy after each step, while the host goes on."""

    def __init__(self):
        super().__init__(Recipe(batches=2))
        self.spans = {"train": [], "validate": []}

    def keep_busy(self, place, cycles):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.cuda._sleep(cycles)
        end.record()
        self.spans[place].append((start, end))

    def on_train_start(self):
        self.began = time.perf_counter()

    def on_train_batch_end(self, *_):
        self.keep_busy("train", 2 * 10**8)

    def on_validation_end(self):
        self.keep_busy("validate", 10**9)

    def on_train_end(self):
        torch.cuda.synchronize()
        self.took = time.perf_counter() - self.began


def time_queued_work():
    fit(model := Queues(), rate := RateProfiler(warmup_batches=1), num_sanity_val_steps=0)
    busy = [sum(start.elapsed_time(end) for start, end in spans) / 1000 for spans in model.spans.values()]
    return rate.elapsed_seconds, *busy, model.took


@pytest.mark.cuda
def test_queued_work_counts_for_the_stretch_that_queued_it(gpus):
    ((elapsed, training, validating, whole),) = gpus(1)(time_queued_work)
    # The margins are for the device's clock against the host's.
    assert 0.99 * training <= elapsed <= whole - 0.99 * validating


def count(cls, way):
    torch.compiler.reset()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fit(model := cls(way), flops := FlopUtilization(1e12), precision="stoke_bf16", max_epochs=1)
    return flops.flops_per_sample, model.compiled_calls


@pytest.mark.parametrize(
    ("cls", "way"), [(Attends, ""), *((Layers, way) for way in ("manual Muon", "reentrant", "recomputed", "compiled"))]
)
@pytest.mark.cuda
def test_the_count_is_the_models_alone(gpus, cls, way):
    assert gpus(1)(count, cls, way) == [(cls.FLOPS, 3 if way == "compiled" else 0)]


def peaks(precision, flags, dtype):
    found = [FlopUtilization(), FlopUtilization("measure")]
    fit(Model(), *found, ScopedTrainFlags(flags), precision=precision, max_epochs=1)
    listed = get_available_flops(torch.device("cuda", 0), dtype)
    return listed, *((flops.peak_flops, flops.peak_source) for flops in found)


@pytest.mark.parametrize(
    ("precision", "flags", "dtype"),
    [
        ("stoke_bf16", {}, torch.bfloat16),
        (None, {"cuda.matmul.allow_tf32": True}, "tfloat32"),
        (None, {"cuda.matmul.fp32_precision": "tf32"}, "tfloat32"),
        (None, {}, torch.float32),
    ],
)
@pytest.mark.cuda
def test_the_peak_is_that_of_the_type_in_use(gpus, precision, flags, dtype):
    ((listed, automatic, (measured, source)),) = gpus(1)(peaks, precision, flags, dtype)
    assert source == "measured"
    if listed is None:
        assert automatic[1] == "measured"
    else:
        assert automatic == (listed, "table")
        assert 0 < measured < 1.1 * listed  # timing only the launches would give more than the data sheet


def trace(folder):
    fit(Model(), ops := OpProfiler(2, 3, dirpath=folder), max_epochs=1)
    return ops.trace, ops.operations


@pytest.mark.cuda
def test_a_trace_has_the_kernels(gpus, tmp_path):
    ((path, operations),) = gpus(1)(trace, tmp_path)
    assert any(event.get("cat") == "kernel" for event in json.loads(path.read_text())["traceEvents"])
    assert operations[0]["device_seconds"] > 0
