"""darts' own models, through its own `fit`, `predict`, `save` and `load`."""

import numpy as np
import pytest
import torch
from darts import TimeSeries
from darts.models import NBEATSModel, TFTModel

from tests.support.oracle import between, snapshot
from tests.support.ranks import rank, world_size
from tests.support.training import assert_matches

STRATEGIES = ["stoke_ddp", "stoke_oss_sddp", "stoke_fsdp"]
MODELS = {
    "nbeats": (NBEATSModel, {"num_stacks": 2, "num_blocks": 2, "num_layers": 2, "layer_widths": 9}),
    "tft": (TFTModel, {"hidden_size": 8, "num_attention_heads": 2, "dropout": 0.0, "add_relative_index": True}),
}
# An epoch is one global batch, so that darts' shuffling does not matter.
WINDOWS = 20


def series(length):
    steps = np.arange(length, dtype=np.float32)
    return TimeSeries.from_values(np.sin(steps / 3) + steps / 20)


def make(name, strategy, folder, epochs, precision=None):
    cls, sizes = MODELS[name]
    trainer = {"strategy": strategy, "accelerator": "cpu", "devices": world_size(), "enable_progress_bar": False}
    return cls(
        input_chunk_length=8,
        output_chunk_length=3,
        batch_size=WINDOWS // world_size(),
        n_epochs=epochs,
        optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.02, "momentum": 0.9},
        random_state=0,
        model_name=f"{strategy}-{epochs}",
        work_dir=str(folder / str(rank())),  # darts' constructors would race to make one folder
        save_checkpoints=True,
        pl_trainer_kwargs=trainer | ({"precision": precision} if precision else {}),
        **sizes,
    )


def train(strategy, name, folder, epochs=5, precision=None):
    model = make(name, strategy, folder, epochs, precision)
    model.fit(series(WINDOWS + 10), val_series=series(17))
    model.save(str(folder / f"{strategy}-{rank()}.pt"))
    return snapshot(model.model), model.trainer.callback_metrics["val_loss"].item()


@pytest.mark.filterwarnings("ignore:.pin_memory. argument is set")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fit_save_load_and_predict(run, strategy, name, tmp_path):
    (start, _), (end, loss) = train("auto", name, tmp_path, epochs=1), train("auto", name, tmp_path)
    results = run(train, strategy, name, tmp_path)
    assert_matches(between(start, end), [weights for weights, _ in results])
    assert [found for _, found in results] == pytest.approx([loss] * 2, rel=1e-4)

    one_device = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False}
    forecasts = [
        MODELS[name][0].load(str(tmp_path / f"{each}-0.pt"), pl_trainer_kwargs=one_device).predict(5, random_state=0)
        for each in ("auto", strategy)
    ]
    np.testing.assert_allclose(forecasts[1].values(), forecasts[0].values(), atol=1e-4)
