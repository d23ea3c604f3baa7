"""Our loops take the place of Lightning's, so they must call the same hooks and keep the same counters."""

import copy
import inspect
import signal
import warnings

import lightning as L
import pytest
from lightning.pytorch.loops import _TrainingEpochLoop
from lightning.pytorch.profilers import SimpleProfiler

from tests.support.oracle import Recipe, loss_of, snapshot, train
from tests.support.training import Model, assert_matches, make_trainer, my_batches

HOOKS = [name for name in vars(L.Callback) if name.startswith("on_") and "checkpoint" not in name]


class Rows(L.pytorch.loggers.logger.DummyLogger):
    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, sorted(metrics)))


class Logs(Model):
    def training_step(self, batch):
        self.log("loss", loss := loss_of(self.net, batch), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_loss", loss_of(self.net, batch), on_step=True, sync_dist=True)

    def val_dataloader(self):
        return [my_batches(2), my_batches(1)]


class EndsEarly(Logs):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


class ByHand(Logs):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


class FetchesItself(Model):
    def training_step(self, dataloader_iter):
        return loss_of(self.net, next(dataloader_iter)[0])

    def validation_step(self, dataloader_iter):
        self.log("val_loss", loss_of(self.net, next(dataloader_iter)[0]), sync_dist=True, batch_size=1)


def course_of_a_fit(strategy, model):
    """Each hook with its arguments and the loops' counters, each row of the logger, and what the profiler timed."""
    calls, logger, profiler = [], Rows(), SimpleProfiler()

    def noting(name):
        def hook(trainer, module, *args):
            numbers = [value for value in args if isinstance(value, int)]
            calls.append((name, len(args), numbers, repr(trainer.fit_loop.state_dict())))

        return hook

    callback = L.Callback()
    vars(callback).update({name: noting(name) for name in HOOKS})
    recipe = Recipe(batches=5, accumulate=1 if model is ByHand else 2, one_cycle=model is not ByHand)
    arguments = {"logger": logger, "log_every_n_steps": 1, "val_check_interval": 3, "profiler": profiler}
    profiler.describe = lambda: None
    trainer = make_trainer(strategy, None, recipe, callbacks=[callback], **arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`dataloader_iter`")  # Lightning calls it experimental, on rank 0
        trainer.fit(model(recipe))
    timed = {
        name.replace(type(trainer.strategy).__name__, ""): len(t) for name, t in profiler.recorded_durations.items()
    }
    return calls, logger.rows, timed


@pytest.mark.parametrize("model", [Logs, EndsEarly, ByHand, FetchesItself])
@pytest.mark.parametrize(("ours", "theirs"), [("stoke_single", "auto"), ("stoke_ddp", "ddp")])
def test_hooks_counters_and_logs_are_those_of_lightnings_loops(run, ours, theirs, model):
    for found, expected in zip(
        run(course_of_a_fit, ours, model)[0], run(course_of_a_fit, theirs, model)[0], strict=True
    ):
        assert found == expected


class CountsBatches(_TrainingEpochLoop):
    count = 0

    def advance(self, data_fetcher):
        self.count += 1
        super().advance(data_fetcher)


def fit_with_own_loop(strategy):
    trainer, model = make_trainer(strategy), Model()
    trainer.fit_loop.epoch_loop = loop = CountsBatches(trainer)
    model.on_train_start = lambda: vars(model).update(classes=inspect.getmro(type(loop)))
    trainer.fit(model)
    order = [cls.__name__ for cls in model.classes if "advance" in vars(cls)]
    return snapshot(model.net), (loop.count, type(loop) is CountsBatches, order)


def test_a_users_subclass_of_a_loop_runs_on_top_of_ours(run):
    states, facts = zip(*run(fit_with_own_loop, "stoke_fsdp"), strict=True)
    assert_matches(train(Recipe()), states)
    assert facts[0] == (12, True, ["CountsBatches", "EpochLoop", "_TrainingEpochLoop"])


class Pasted(_TrainingEpochLoop):
    def advance(self, data_fetcher):
        _TrainingEpochLoop.advance(self, data_fetcher)


@pytest.mark.parametrize("name", ["advance", "_position"])
def test_a_loop_that_would_bypass_ours_is_refused(name):
    trainer = make_trainer("stoke_single")
    if name == "advance":
        trainer.fit_loop.epoch_loop = Pasted(trainer)
    else:
        trainer.fit_loop.epoch_loop._position = 0
    with pytest.raises(TypeError, match=rf"\.{name}` would bypass .*super"):
        trainer.fit(Model())


class TestsItself(Logs):
    __test__ = False

    def test_step(self, batch):
        self.log("test_loss", loss_of(self.net, batch), on_step=True, sync_dist=True)

    def test_dataloader(self):
        return my_batches(2)

    def on_train_end(self):
        state = copy.copy(self.trainer.state)
        self.result = self.trainer.test(self, verbose=False)
        self.trainer.state = state


def fit_and_test_within(strategy):
    handler = signal.getsignal(signal.SIGTERM)
    make_trainer(strategy).fit(model := TestsItself())
    assert signal.getsignal(signal.SIGTERM) is handler, "a later run would hang on SIGTERM"
    return snapshot(model.net), model.result == make_trainer(strategy).test(model, verbose=False)


def test_the_last_hook_of_a_fit_may_start_a_test(run):
    states, same = zip(*run(fit_and_test_within, "stoke_fsdp"), strict=True)
    assert_matches(train(Recipe()), states)
    assert all(same)
