"""`stoke fit`, `validate`, `test` and `predict`."""

import re
import tempfile
from argparse import Namespace
from itertools import count

from lightning.pytorch import Callback, LightningModule, Trainer

from stoke_lightning.checkpoint.foreign.kinds import is_foreign_folder
from stoke_lightning.checkpoint.section import NotACheckpoint
from stoke_lightning.checkpoint.storage import atomic
from stoke_lightning.checkpoint.storage.folder_index import DATA_FOLDER, INDEX, entries
from stoke_lightning.checkpoint.storage.reading import open_checkpoint
from stoke_lightning.cli.job import Job
from stoke_lightning.cli.mistakes import Mistake
from stoke_lightning.cli.text import print_table

# Lightning finds or fetches these itself.
_NOT_A_PATH = re.compile(r"best|last|hpc|registry(:.*)?|https?://.*")


class SaveConfig(Callback):
    """Saves the config beside the logs. A different one from an earlier run is kept, and this one gets a version."""

    def __init__(self, text: str) -> None:
        self._content = text.encode(errors="surrogateescape")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        log_dir = trainer.log_dir  # on every rank, since it is broadcast
        if not trainer.is_global_zero or log_dir is None:
            return
        filesystem, folder = atomic.locate(log_dir)
        for number in count():
            name = f"{folder}/config-v{number}.yaml" if number else f"{folder}/config.yaml"
            if not filesystem.exists(name):
                with atomic.replacing(filesystem, name) as stream:
                    stream.write(self._content)
            if filesystem.cat_file(name) == self._content:
                return


def run(options: Namespace, config_arguments: list[str]) -> int:
    job = Job(options.command, config_arguments)
    folder = _check_ckpt_path(job)
    job.build()
    arguments = job.trainer_arguments()
    if options.dry_run:
        with tempfile.TemporaryDirectory() as scratch:
            arguments.update(fast_dev_run=1, default_root_dir=scratch, logger=False)
            _dry_run(job, Trainer(**arguments), folder)
        return 0
    if job.call == "fit" and not arguments["fast_dev_run"]:
        arguments["callbacks"].append(SaveConfig(job.parser.dump(job.config, skip_unset=False)))
    trainer = Trainer(**arguments)
    if folder:
        return _evaluate_each(job, trainer, folder)
    getattr(trainer, job.call)(**job.call_arguments())
    return 0


def _check_ckpt_path(job: Job) -> list[str]:
    """Check it before the model is built. If it is a folder of checkpoints, returns their paths."""
    if job.config["ckpt_path"] is None or _NOT_A_PATH.fullmatch(path := str(job.config["ckpt_path"])):
        return []
    filesystem, name = atomic.locate(path)
    names = entries(filesystem, name) if filesystem.isdir(name) else None
    if names is None or INDEX in names or any(map(DATA_FOLDER.fullmatch, names)) or is_foreign_folder(filesystem, name):
        open_checkpoint(path, job.config["weights_only"] is not False)
        return []
    if job.call not in ("validate", "test"):
        raise Mistake(f"{path} is a folder and not a checkpoint. Name one of the checkpoints in it.")
    found = [name for name in names if name.lower().endswith(".ckpt") and not name.startswith(".")]
    if not found:
        raise Mistake(f"{path} holds no checkpoint: no name in it ends in .ckpt.")
    found.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name[: -len(".ckpt")]))
    return [f"{path.rstrip('/')}/{name}" for name in found]


def _dry_run(job: Job, trainer: Trainer, folder: list[str]) -> None:
    arguments = job.call_arguments()
    if folder:
        arguments["ckpt_path"] = folder[-1]
    elif job.call == "fit":  # a resumed run would be past its one step already
        arguments["ckpt_path"] = None
    result = getattr(trainer, job.call)(**arguments)
    if trainer.global_step == 0 if job.call == "fit" else result == []:
        raise Mistake("The dry run took no step. Check that the loader has a batch, and that the model has the step.")
    if trainer.is_global_zero:
        print(f"The dry run passed: the config is valid, and {type(job.model).__name__} took one step of {job.call}.")


def _evaluate_each(job: Job, trainer: Trainer, paths: list[str]) -> int:
    """A damaged checkpoint gets an empty row and is reported last, since the others may have taken hours."""
    arguments = job.call_arguments() | {"verbose": False}
    results: dict[str, dict[str, float]] = {}
    damaged = []
    for path in paths:
        name = path.rpartition("/")[2]
        try:
            open_checkpoint(path, arguments["weights_only"])
        except NotACheckpoint as error:
            results[name] = {}
            damaged.append(str(error))
            continue
        by_loader = getattr(trainer, job.call)(**arguments | {"ckpt_path": path})
        results[name] = {key: value for metrics in by_loader for key, value in metrics.items()}
    if not trainer.is_global_zero:
        return 0
    keys = list(dict.fromkeys(key for metrics in results.values() for key in metrics))
    rows = [[name, *(f"{row[key]:.6g}" if key in row else "-" for key in keys)] for name, row in results.items()]
    print_table([["checkpoint", *keys], *rows])
    if damaged:
        raise Mistake(" ".join(damaged))
    return 0
