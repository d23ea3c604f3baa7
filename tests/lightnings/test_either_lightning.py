"""`pytorch_lightning` works as `lightning.pytorch` does, alone or beside it."""

import inspect
import json
import pickle
import re
import sys

import lightning.pytorch as L
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.cli import LightningCLI

import stoke_lightning as stoke
from stoke_lightning import callbacks
from tests.support import scripts
from tests.support.oracle import Net, Recipe, loss_of, snapshot, train
from tests.support.ranks import world_size
from tests.support.snippets import snippets
from tests.support.training import CLASSES, STRATEGIES, ZERO, Model, assert_identical, assert_matches, my_batches

TIMED = re.compile("per_sec|utili|time")
RECIPE = Recipe("AdamW", accumulate=2, clip=0.5)
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Standalone(pl.LightningModule):
    def __init__(self, recipe=RECIPE):
        super().__init__()
        self.recipe, self.net = recipe, Net()

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch), sync_dist=True)

    def train_dataloader(self):
        return my_batches(self.recipe.batches)

    def val_dataloader(self):
        return my_batches(1)

    def configure_optimizers(self):
        return self.recipe.make_optimizer(self.net)


MODELS = {L: Model, pl: Standalone}


def trainer_of(package, **arguments):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "use_distributed_sampler": False}
    return package.Trainer(**{"accelerator": "cpu", "devices": world_size(), **settings, **QUIET, **arguments})


def there_and_back(strategy, given_as, folder):
    """Three epochs, each resumed from a checkpoint of the other Lightning."""
    path = None
    for epoch, package in enumerate((pl, L, pl), start=1):
        stage = {"stage": int(strategy[-1])} if strategy in ZERO else {}
        given = {"strategy": strategy, "precision": "stoke_apex_o0"}
        if given_as == "objects":
            plugins = [stoke.StokeApexPrecision("O0"), stoke.StokeCheckpointIO()]
            given = {"strategy": CLASSES[strategy](**stage), "plugins": plugins}
        trainer, model = trainer_of(package, max_epochs=epoch, **given), MODELS[package](RECIPE)
        trainer.fit(model, ckpt_path=path)
        assert isinstance(trainer.strategy, CLASSES[strategy]) and isinstance(
            trainer.strategy, package.strategies.Strategy
        )
        trainer.save_checkpoint(path := folder / f"{epoch}.ckpt")
    return snapshot(model.net)


@pytest.mark.pairwise("none")
@pytest.mark.parametrize("given_as", ["names", "objects"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_moves_between_them_by_its_checkpoints(run, strategy, given_as, tmp_path):
    reference = train(Recipe("AdamW", accumulate=2, clip=0.5, epochs=3))
    assert_matches(reference, run(there_and_back, strategy, given_as, tmp_path))


def with_every_callback(strategy, folder):
    flags = {"flags": {"cudnn.benchmark": True}}
    given = {
        **dict.fromkeys(("GlobalFlags", "ScopedTrainFlags", "ScopedValidateFlags"), flags),
        "CheckpointExtras": {"extras": {"version": 1}},
        "DebugArgsPath": {"debug_args_path": folder / "flags.yaml"},
        "Sparsity": {"sparsity": 0.5, "algorithm": "RigL", "params": ["*hidden.0.weight"], "update_every": 2},
        "SelectiveGrad": {
            "mask": lambda _, weight: weight > 0,
            "params": "*features.weight",
        },
    }
    classes = [getattr(callbacks, name) for name in callbacks.__all__]
    classes = [c for c in classes if inspect.isclass(c) and issubclass(c, L.Callback) and not inspect.isabstract(c)]
    results = []
    for package in (L, pl):
        made, rows = [cls(**given.get(cls.__name__, {})) for cls in classes], {}
        place = {"default_root_dir": folder / package.__name__, "enable_checkpointing": True, "log_every_n_steps": 1}
        logger = package.loggers.CSVLogger(folder / package.__name__)
        trainer = trainer_of(package, strategy=strategy, max_epochs=2, callbacks=made, logger=logger, **place)
        logger.log_metrics = lambda metrics, step, rows=rows: rows.setdefault(step, {}).update(metrics)
        model = MODELS[package](RECIPE)
        model.mean = torchmetrics.MeanMetric()
        model.on_validation_batch_end = lambda *_, mean=model.mean: mean.update(2.0)
        trainer.fit(model)
        assert all(isinstance(callback, package.Callback) for callback in made)
        untimed = {step: {k: None if TIMED.search(k) else v for k, v in row.items()} for step, row in rows.items()}
        results.append((snapshot(model.net), untimed))
    return results


@pytest.mark.parametrize("strategy", ["stoke_fsdp"])
def test_every_callback_does_the_same_in_both(run, strategy, tmp_path):
    (tmp_path / "flags.yaml").write_text("cudnn.benchmark: true")
    (weights, rows), (other_weights, other_rows) = run(with_every_callback, strategy, tmp_path)[0]
    assert_identical(weights, other_weights)
    assert rows == other_rows and len(rows[1]) > 20


class Counting(callbacks.WeightEMA, L.callbacks.Timer):
    """A user's class, on one base of ours and one of Lightning's."""

    def __init__(self):
        super().__init__(decay=0.5)
        L.callbacks.Timer.__init__(self)
        self.starts = 0

    def on_train_start(self, trainer, pl_module):
        self.starts += 1
        super().on_train_start(trainer, pl_module)


def test_a_users_subclass_serves_both_in_turn():
    callback = Counting()
    for package in (pl, L, pl):
        trainer = trainer_of(package, strategy="stoke_single", max_epochs=1, callbacks=callback)
        trainer.fit(model := MODELS[package](RECIPE))
        assert all(isinstance(callback, cls) for cls in (Counting, callbacks.WeightEMA, package.callbacks.Timer))
        live = snapshot(model.net)
        with stoke.full_weights(model.net, ema=False), stoke.full_weights(model, ema=True):
            assert not torch.equal(model.net.head.weight, live["head.weight"])
    assert callback.starts == 3 and not isinstance(callback, callbacks.Checkpoint)
    assert type(pickle.loads(pickle.dumps(callback))) is type(callback)


class Notes(L.Callback):
    def __init__(self):
        self.trainers = []

    def on_fit_start(self, trainer, pl_module):
        self.trainers.append(trainer)


def test_global_callbacks_and_the_modules_own_reach_both():
    class Watched(Standalone):
        def configure_callbacks(self):
            return callbacks.EMALoss()

    with callbacks.register_global_callback(notes := Notes()):
        trainers = [trainer_of(package, max_epochs=1) for package in (pl, L)]
    trainers[0].fit(Watched())
    trainers[1].fit(Model())
    assert notes.trainers == trainers
    assert [isinstance(callback, pl.Callback) for callback in trainers[0].callbacks[1:]] == [True]


def test_a_trainer_leaves_other_objects_as_they_are():
    trainer_of(pl, callbacks=[notes := Notes()])
    assert type(notes) is Notes


def test_each_lightning_cli_gets_its_own_classes(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    strategy = {"class_path": "stoke_lightning.StokeOSSStrategy", "init_args": {"timeout": 7}}
    config = {"strategy": strategy, "callbacks": [{"class_path": "stoke_lightning.callbacks.WeightEMA"}], **QUIET}
    arguments = ["--config", json.dumps({"trainer": config}), "--trainer.precision", "stoke_amp"]
    cli = LightningCLI(Standalone, run=False, seed_everything_default=False, args=arguments)
    assert (
        isinstance(cli.trainer.strategy, pl.strategies.DDPStrategy) and cli.trainer.precision_plugin.name == "stoke_amp"
    )
    assert cli.config.trainer.strategy.class_path == "stoke_lightning.StokeOSSStrategy"
    assert cli.config.trainer.callbacks[0].class_path == "stoke_lightning.callbacks.WeightEMA"


@pytest.mark.parametrize(
    "packages",
    [
        "pytorch_lightning lightning",
        pytest.param("lightning.pytorch pytorch_lightning", marks=pytest.mark.all_variants_only),
    ],
)
def test_our_names_may_come_first_and_the_other_lightning_is_not_imported(packages):
    script = scripts.ROOT / "tests/support/jobs/one_lightning.py"
    assert "all is well" in scripts.run(sys.executable, script, *packages.split(), cold=True).stdout


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("fit -c run.yaml --dry_run", "dry run passed"),
        (
            "fit --model models.Regression --data models.Points --trainer.strategy stoke_single --dry_run",
            "dry run passed",
        ),
        ("verify -c split.yaml --trainer.strategy stoke_fsdp --trainer.devices 2", "Match:"),
    ],
)
def test_the_command_follows_the_models_lightning(line, says, tmp_path):
    models = (scripts.ROOT / "tests/support/jobs/models.py").read_text()
    (tmp_path / "models.py").write_text(models.replace("import lightning as L", "import pytorch_lightning as L"))
    (tmp_path / "run.yaml").write_text(snippets("docs/command.md", "yaml")[0])
    (tmp_path / "model.yaml").write_text("class_path: models.Regression")
    (tmp_path / "split.yaml").write_text("model: model.yaml\ndata: models.Points\ntrainer: {accelerator: cpu}")
    (tmp_path / "stoke.py").write_text("import sys\nfrom _stoke_command import main\nsys.exit(main())")
    assert says in scripts.run(sys.executable, "stoke.py", *line.split(), cwd=tmp_path).stdout
