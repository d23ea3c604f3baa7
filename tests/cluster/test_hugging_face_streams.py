"""Hugging Face's streaming datasets, from local files, under `stoke_ddp` on two ranks."""

import json
import os
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support.ranks import RankGroup, rank, world_size
from tests.support.runs.data import fit, flat, global_batches

SAMPLES, FILES, STEPS = 48, 4, 8


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for number, values in enumerate(torch.arange(float(SAMPLES)).view(FILES, -1).tolist()):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps({"value": value}) + "\n" for value in values))
    return sorted(map(str, folder.iterdir()))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (offline | {"HF_HOME": os.fspath(tmp_path_factory.mktemp("home"))}).items():
            patch.setenv(name, value)
        yield (group := RankGroup(2))
        group.close()


def values_of(samples):
    return torch.tensor([sample["value"] for sample in samples])


def loader(files, steps, workers, kind=DataLoader, **options):
    import datasets.distributed  # here, since it reads the environment

    stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    if "shuffled" in steps:
        stream = stream.shuffle(seed=None if "unseeded" in steps else 3, buffer_size=10)
    if "split" in steps:
        stream = datasets.distributed.split_dataset_by_node(stream, rank(), world_size())
    options |= {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    return kind(stream, SAMPLES // STEPS // world_size(), collate_fn=values_of, **options)


PIPELINES = ["plain", "shuffled", "split", "shuffled, split"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", PIPELINES)
def test_each_sample_comes_once(two, files, steps, workers):
    results = two(fit, "stoke_ddp", partial(loader, files, steps, workers), validate=True)
    for epoch in (0, 1):
        assert sorted(flat(global_batches(results, epoch))) == list(range(SAMPLES))
    assert sorted(flat(result["validated"] for result in results)) == sorted(2 * list(range(SAMPLES)))


def assert_resumes(two, make, stop, path, **arguments):
    whole = two(fit, "stoke_ddp", make, **arguments)
    two(fit, "stoke_ddp", make, max_steps=stop, save=path, **arguments)
    for expected, found in zip(whole, two(fit, "stoke_ddp", make, source=path, **arguments), strict=True):
        assert flat(found["epochs"].values()) == flat(expected["epochs"].values())[stop:]
        assert found["weights"] == expected["weights"]
    return whole


@pytest.mark.parametrize(("kind", "stop"), [(DataLoader, 3), (StatefulDataLoader, 3), (StatefulDataLoader, STEPS)])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", PIPELINES)
def test_a_resume_is_exact(two, files, steps, workers, kind, stop, tmp_path):
    assert_resumes(two, partial(loader, files, steps, workers, kind), stop, tmp_path / "a.ckpt")


@pytest.mark.parametrize("steps", ["plain", "split"])
def test_persistent_workers_start_the_next_epoch_at_its_beginning(two, files, steps, tmp_path):
    make = partial(loader, files, steps, 2, StatefulDataLoader, persistent_workers=True)
    assert_resumes(two, make, 3, tmp_path / "a.ckpt")


class SetsEpoch(Callback):
    def on_train_epoch_start(self, trainer, _):
        trainer.train_dataloader.dataset.set_epoch(trainer.current_epoch)


@pytest.mark.parametrize("stop", [2 * STEPS + 3, 3 * STEPS])
@pytest.mark.parametrize(("steps", "kind"), [("shuffled", DataLoader), ("plain", StatefulDataLoader)])
def test_a_resume_is_exact_where_a_hook_sets_the_epoch(two, files, steps, kind, stop, tmp_path):
    make, arguments = partial(loader, files, steps, 0, kind), {"callbacks": [SetsEpoch()], "max_epochs": 4}
    whole = assert_resumes(two, make, stop, tmp_path / "a.ckpt", **arguments)
    assert global_batches(whole, 2) != global_batches(whole, 0)


def fit_with_warning(make):
    with pytest.warns(UserWarning, match="another seed on each rank"):
        fit("stoke_ddp", make, max_steps=1)


@pytest.mark.parametrize("steps", ["shuffled, unseeded", "shuffled, unseeded, split"])
def test_a_shuffle_without_a_seed_gets_a_warning(two, files, steps):
    two(fit_with_warning, partial(loader, files, steps, 0))
