"""RateProfiler, FlopUtilization, OpProfiler and SavePerformanceData, on a clock that only the model moves."""

import json
import pickle
import sys
from collections import Counter

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from stoke_lightning.callbacks import Checkpoint
from stoke_lightning.callbacks.profiling.flops import FlopUtilization
from stoke_lightning.callbacks.profiling.op_profiler import OpProfiler
from stoke_lightning.callbacks.profiling.performance import PerfData, SavePerformanceData
from stoke_lightning.callbacks.profiling.rate import RateProfiler
from stoke_lightning.callbacks.reporting.run_folder import ArtifactDirCallback
from stoke_lightning.callbacks.training.flags import DebugArgsPath, GlobalFlags, ScopedTrainFlags, ScopedValidateFlags
from tests.support.logs import logged, printed
from tests.support.models.flops import NET_FLOPS, Attends, Layers
from tests.support.operations import CountsOperations
from tests.support.oracle import Recipe, global_batches, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import SHARDED, SHARDED_WEIGHTS, Model, assert_identical, make_trainer

RECIPE = Recipe(batches=6, accumulate=2)


def rows(rank, index):
    return 2 + (index + 2 * rank) % 4


def seconds(rank, index):
    return 1 + index % 3 + rank / 4


class Timed(Model):
    """Ranks and batches differ in size and time. Validating and saving take far longer."""

    now = 0.0

    def train_dataloader(self):
        batches = enumerate(global_batches(self.recipe.batches))
        return DataLoader([[c[rank() :: 2][: rows(rank(), i)] for c in batch] for i, batch in batches], None)

    def on_train_batch_start(self, batch, index):
        self.now += seconds(rank(), index)

    def on_validation_start(self):
        self.now += 100

    def on_save_checkpoint(self, checkpoint):
        self.now += 1000


def on_the_clock_of(model, *callbacks):
    for callback in callbacks:
        callback._clock = lambda: model.now
    return callbacks


def expected(size, batches):
    """The job's samples and seconds in those batches of the fit."""
    samples = sum(rows(rank, batch % 6) for rank in range(size) for batch in batches)
    return samples, sum(seconds(size - 1, batch % 6) for batch in batches)


def events(path):
    return Counter(event["name"] for event in json.loads(path.read_text())["traceEvents"])


def profile(strategy, folder):
    settings = {"units": ["Sequential"], "activation_checkpointing": True} if strategy in SHARDED_WEIGHTS else None
    model, results = Timed(RECIPE), []
    rate, flops = on_the_clock_of(model, RateProfiler(0.25), FlopUtilization("2e4"))
    ops, runs = OpProfiler(2, 3, top=500), ArtifactDirCallback(folder)
    loggers = [CSVLogger(folder, "csv", 0), TensorBoardLogger(folder, "board", 0)]
    for module, callbacks in ((Timed(RECIPE), []), (model, [SavePerformanceData(), ops, rate, flops, runs])):
        counts, saver = CountsOperations(), Checkpoint(folder / f"saves{len(results)}", every_n_steps=4)
        arguments = {"enable_checkpointing": True, "logger": loggers if callbacks else False, "log_every_n_steps": 2}
        trainer = make_trainer(strategy, None, RECIPE, settings, callbacks=[*callbacks, counts, saver], **arguments)
        with printed() as lines:
            trainer.fit(module)
        results.append((snapshot(module.net), counts.per_batch))
    assert not {"save_checkpoint", "backward", "optimizer_step"} & {*vars(trainer), *vars(trainer.strategy)}
    assert_identical(results[0][0], results[1][0])
    # Besides the reports: the counted batch, and the end of each validation.
    added = (results[1][1] - results[0][1]).any(1).nonzero().flatten().tolist()
    assert set(added) - {0, 5} == {3, 7, 11}, added
    return rate.global_rate, flops.flops_per_sample, ops.trace, runs.path, lines, world_size()


@pytest.mark.parametrize("strategy", ["auto", "ddp", "stoke_ddp", "stoke_horovod", *SHARDED])
def test_the_numbers_describe_the_whole_job_and_training_is_unchanged(run, strategy, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = run(profile, strategy, tmp_path)
    *_, folder, lines, size = results[0]
    totals = {step: expected(size, range(2, 2 * step + 2)) for step in (1, 3, 5)}
    overall = {step: samples / time for step, (samples, time) in totals.items()}
    smoothed = {1: overall[1]}
    for step in (3, 5):
        samples, time = expected(size, range(2 * step - 2, 2 * step + 2))
        smoothed[step] = 0.25 * smoothed[step - 2] + 0.75 * samples / time
    wanted = {
        "rate/avg_samples_per_sec": overall,
        "rate/samples_per_sec": smoothed,
        "flops/per_sec": {step: NET_FLOPS * rate for step, rate in overall.items()},
        "flops/utilization": {step: 100 * NET_FLOPS * rate / (size * 2e4) for step, rate in overall.items()},
    }
    board = EventAccumulator(str(tmp_path / "board/version_0")).Reload()
    for key, values in wanted.items():
        assert logged(tmp_path / "csv/version_0", key) == pytest.approx(values)
        assert {event.step: event.value for event in board.Scalars(key)} == pytest.approx(values)
    assert lines == ["FLOPs: 3874 a sample. Peak: 2e+04 a second for each device in float32, as given."]

    for number, (rate, count, trace, its_folder, *_) in enumerate(results):
        assert (rate, count, its_folder) == (pytest.approx(overall[5]), NET_FLOPS, folder)
        assert trace == folder / f"trace_step2_rank{number}.json"
        # Four batches, and the validation after the third step is not among them.
        assert events(trace)["aten::cross_entropy_loss"] == 4
    assert json.loads((folder / "status.json").read_text())["status"] == "finished"
    data = PerfData.load(folder / "performance.json")
    assert (data.total_samples, data.total_time) == totals[5]
    assert data.flop_utilization == pytest.approx(wanted["flops/utilization"][5])
    assert (data.attrs["peak_flops"], data.attrs["peak_source"]) == (size * 2e4, "given")
    assert {row["name"]: row["calls"] for row in data.attrs["operations"]}["aten::cross_entropy_loss"] == 4


def fit(model, *callbacks, precision=None, **arguments):
    arguments = {"max_epochs": 1, "limit_val_batches": 0, "callbacks": list(callbacks), **arguments}
    trainer = make_trainer("stoke_single", precision, **arguments)
    with printed() as lines:
        trainer.fit(model)
    return trainer, lines


def test_a_count_on_the_device_no_warm_up_and_a_report_at_the_end():
    model = Timed()
    (rate,) = on_the_clock_of(
        model,
        RateProfiler(0, every_n_steps=4, warmup_batches=0, batch_size_fn=lambda b: (b[1] < 99).sum(), prog_bar=True),
    )
    trainer, _ = fit(model, rate)
    (samples, time), (last_samples, last_time) = expected(1, range(6)), expected(1, (4, 5))
    assert (rate.total_count, rate.elapsed_seconds) == (7 * samples, time)
    assert trainer.progress_bar_metrics["rate/samples_per_sec"] == rate.rate == 7 * last_samples / last_time


def test_a_fit_that_is_too_short_to_measure_says_so(tmp_path):
    with pytest.warns(UserWarning) as caught:
        fit(Model(), RateProfiler(), OpProfiler(dirpath=tmp_path), max_steps=2)
    said = " ".join(str(warning.message) for warning in caught)
    assert "timed nothing" in said and "no trace of steps 3 to 5" in said


@pytest.mark.parametrize("way", ["Muon", "manual Muon", "reentrant", "recomputed", "compiled", "skips"])
def test_the_count_is_the_models_alone(way):
    torch.compiler.reset()
    fit(model := Layers(way), flops := FlopUtilization(1e9))
    assert flops.flops_per_sample == Layers.FLOPS
    assert model.compiled_calls == (3 if way == "compiled" else 0)
    fit(plain := Layers(way))
    assert_identical(snapshot(model), snapshot(plain))


def test_reports_fall_on_the_steps_that_lightning_logs_under_manual_optimization(tmp_path):
    class StepsOnce(Layers):
        def training_step(self, batch, index):
            self.log("index", float(index))
            if index == 0:
                super().training_step(batch, index)

    fit(StepsOnce("manual"), RateProfiler(warmup_batches=0), logger=CSVLogger(tmp_path, "", 0), log_every_n_steps=2)
    folder = tmp_path / "version_0"
    assert list(logged(folder, "rate/samples_per_sec")) == list(logged(folder, "index")) == [1, 3]


def test_attention_counts_and_the_peak_is_measured_in_the_type_of_the_products():
    _, lines = fit(model := Attends(""), flops := FlopUtilization(), precision="stoke_bf16")
    assert (flops.flops_per_sample, flops.peak_source) == (Attends.FLOPS, "measured")
    assert lines[0].endswith("in bfloat16, measured.") and 0 < flops.flop_utilization < 100
    after = torch.get_rng_state()
    fit(plain := Attends(""), precision="stoke_bf16")
    assert_identical((snapshot(model), after), (snapshot(plain), torch.get_rng_state()))


class Bilinear(Layers):
    def loss(self, batch):
        return nn.functional.bilinear(batch, batch, self.first.weight[None]).mean()


def test_a_kernel_without_a_formula_is_named_and_the_user_can_give_the_count():
    with pytest.warns(UserWarning, match="no FLOP formula for _trilinear. Pass flops_per_sample"):
        fit(Bilinear(""), FlopUtilization(1e9))
    model = Timed()
    fit(model, *on_the_clock_of(model, flops := FlopUtilization(50, flops_per_sample=10)))
    samples, time = expected(1, range(2, 6))
    assert flops.flop_utilization == pytest.approx(100 * 10 * samples / time / 50)
    with pytest.raises(ValueError, match=r"table has no entry for cpu in torch\.float32"):
        fit(Model(), FlopUtilization("Table"))


class Fails(Timed):
    at = 4

    def training_step(self, batch):
        loss = super().training_step(batch)
        if self.global_step == self.at:
            raise ValueError("a bad sample")
        return loss


@pytest.mark.parametrize("at", [0, 4])
def test_an_exception_stops_the_profilers_and_keeps_what_they_have(at, tmp_path):
    model, ops = Fails(), OpProfiler(1, 6, record_shapes=True, profile_memory=True)
    model.at = at
    timers = on_the_clock_of(model, RateProfiler(every_n_steps=1), FlopUtilization(1e9))
    with pytest.raises(ValueError, match="a bad sample"):
        fit(model, *timers, ops, SavePerformanceData(), default_root_dir=tmp_path)
    assert not torch.autograd._profiler_enabled() and not torch._C._len_torch_dispatch_stack()
    assert not {"training_step", "remove_checkpoint"} & vars(model.trainer.strategy).keys()
    assert ops.trace == tmp_path / "artifacts/trace_step1_rank0.json"
    assert events(ops.trace)["aten::nll_loss_backward"] >= at and events(ops.trace)["[memory]"]
    assert "Input Dims" in ops.trace.read_text()
    data = PerfData.load(tmp_path / "artifacts/performance.json")
    assert (data.total_samples, data.total_time) == expected(1, range(2, at))


def test_an_early_end_writes_the_trace_and_two_profilers_take_turns(tmp_path):
    first, second = OpProfiler(2, 2, dirpath=tmp_path, with_stack=True, top=2), OpProfiler(3, 9, dirpath=tmp_path)
    fit(Model(), first, second, max_steps=4)
    assert [events(ops.trace)["aten::cross_entropy_loss"] for ops in (first, second)] == [1, 2]
    assert ["loss_of" in ops.trace.read_text() for ops in (first, second)] == [True, False]
    assert len(first.operations) == 2 and first.operations[0]["host_seconds"] >= first.operations[1]["host_seconds"] > 0
    with pytest.raises(RuntimeError, match="one profiler at a time"):
        fit(Model(), OpProfiler(1, 3, dirpath=tmp_path, top=0), OpProfiler(2, dirpath=tmp_path))


def test_performance_data_merges(tmp_path):
    PerfData(100, 10, 30, 100, {"rate": 9, "host": "a"}).save(tmp_path / "first.json")
    merged = PerfData.load(tmp_path / "first.json").merge(PerfData(500, 20, 10, 300, {"rate": 26}))
    assert (merged.samples_per_sec, merged.flop_utilization, merged.attrs) == (20, 10, {"rate": 26, "host": "a"})
    (tmp_path / "other.json").write_text('{"total_samples": 1}')
    with pytest.raises(ValueError, match=r"other\.json is not a file of performance data: it has no total_time"):
        PerfData.load(tmp_path / "other.json")
    with pytest.raises(ValueError, match="nothing to save"):
        fit(Model(), SavePerformanceData(tmp_path / "none.json"))


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (RateProfiler, {"smoothing": 1}, "from 0 to below 1"),
        (RateProfiler, {"batch_size_fn": 8}, "a function"),
        (FlopUtilization, {"peak_flops": "989 TFLOPS"}, "such as 989e12, or 'auto'"),
        (OpProfiler, {"start_step": 5, "end_step": 4}, "end_step=4 is not valid: pass a whole number from 5"),
        (OpProfiler, {"dirpath": "s3://bucket/traces"}, "needs a local path"),
    ],
)
def test_bad_settings(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        cls(**settings)


CONFIG = """
trainer:
  callbacks:
    - class_path: stoke_lightning.callbacks.reporting.run_folder.ArtifactDirCallback
    - class_path: stoke_lightning.callbacks.profiling.performance.SavePerformanceData
    - class_path: stoke_lightning.callbacks.profiling.rate.RateProfiler
      init_args: {smoothing: 1e-1, batch_size_fn: builtins.len}
    - class_path: stoke_lightning.callbacks.profiling.flops.FlopUtilization
      init_args: {peak_flops: 989e12}
    - class_path: stoke_lightning.callbacks.profiling.op_profiler.OpProfiler
      init_args: {start_step: "7"}
    - class_path: stoke_lightning.callbacks.training.flags.GlobalFlags
      init_args:
        flags: {cudnn.benchmark: "true"}
    - class_path: stoke_lightning.callbacks.training.flags.ScopedTrainFlags
      init_args:
        flags: {cuda: {matmul: {fp32_precision: tf32}}}
    - class_path: stoke_lightning.callbacks.training.flags.ScopedValidateFlags
      init_args: {path: flags.yaml}
    - class_path: stoke_lightning.callbacks.training.flags.DebugArgsPath
      init_args: {debug_args_path: flags.yaml}
"""


def test_all_are_made_from_yaml_and_pickle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags.yaml").write_text("mkldnn.enabled: false")
    (tmp_path / "config.yaml").write_text(CONFIG)
    monkeypatch.setattr(sys, "argv", ["train.py", "--trainer.accelerator=cpu", "--config=config.yaml"])
    trainer = LightningCLI(BoringModel, run=False, seed_everything_default=False).trainer
    made = {type(callback): pickle.loads(pickle.dumps(callback)) for callback in trainer.callbacks}
    assert {ArtifactDirCallback, SavePerformanceData} < made.keys()
    assert (made[RateProfiler].smoothing, made[RateProfiler].batch_size_fn, made[OpProfiler].end_step) == (0.1, len, 9)
    assert made[FlopUtilization]._find_peak(torch.device("cpu"), torch.float32) == (989e12, "given")
    assert made[GlobalFlags].flags == {"cudnn.benchmark": True}
    assert made[ScopedTrainFlags].flags == {"cuda.matmul.fp32_precision": "tf32"}
    assert made[ScopedValidateFlags].flags == made[DebugArgsPath].flags == {"mkldnn.enabled": False}
