"""What the device's allocator has handed out, in each stage of a run."""

import gc

import lightning as L
import pytest
import torch

from stoke_lightning.callbacks import WeightEMA
from tests.support.gpu import GPUs
from tests.support.models.blocks import Block, Blocks, BlocksModel, rows_of
from tests.support.training import SHARDED_WEIGHTS, make_trainer

pytestmark = pytest.mark.gpu
WIDTH, DEPTH = 127, 10
# In fp32.
UNIT = sum(param.nbytes for param in Block(WIDTH).parameters())


class Peaks(L.Callback):
    """For each stage, the most that it ever added to what was there when it began, in units."""

    def __init__(self):
        self.added, self.stage = {}, None

    def begin(self, stage):
        if self.stage is not None:
            added = (torch.accelerator.max_memory_allocated() - self.before) / UNIT
            self.added[self.stage] = max(added, self.added.get(self.stage, 0))
        torch.accelerator.reset_peak_memory_stats()
        self.stage, self.before = stage, torch.accelerator.memory_allocated()

    def setup(self, *_, **__):
        gc.collect()
        self.begin("start")

    def on_train_batch_start(self, trainer, *_):
        self.begin("forward" if trainer.global_step else "first forward")

    def on_before_backward(self, *_):
        self.begin("backward")

    def on_after_backward(self, *_):
        self.begin(None)

    def on_validation_start(self, *_):
        self.begin("validation")

    def on_validation_end(self, *_):
        self.begin(None)

    def on_train_end(self, *_):
        self.begin("end")


class WithExample(BlocksModel):
    def __init__(self):
        super().__init__(Blocks(DEPTH, WIDTH))
        self.example_input_array = rows_of(0, 0)

    def forward(self, rows):
        return self.net(rows)


def peaks(strategy, precision, settings=None):
    callbacks = [seen := Peaks(), WeightEMA()]
    arguments = {"callbacks": callbacks, "max_epochs": 1, "limit_train_batches": 3, "enable_model_summary": True}
    trainer = make_trainer(strategy, precision, None, settings, accelerator=GPUs(), num_sanity_val_steps=0, **arguments)
    trainer.fit(WithExample())
    seen.begin(None)
    return seen.added


# A rank's shards of the weights, or of the gradients.
SHARDS = DEPTH / 2
# The root, the activations, and the vectors that stay in fp32.
SMALL = 0.3


@pytest.mark.parametrize("precision", [None, "stoke_bf16", "stoke_amp"])
def test_fsdp_holds_its_shards_and_two_units(gpus, precision):
    # Autocast casts five of a block's six squares of weights.
    cast = 0 if precision is None else 5 / 6 / 2
    for added in gpus(2)(peaks, "stoke_fsdp", precision):
        assert added["start"] < SHARDS + 2 + SMALL
        # The first step gathers in fp32, to see what autocast does, and so has autocast's copy of one unit too.
        assert added["first forward"] < 2 + cast + SMALL
        # Later ones cast only this rank's half of a unit.
        assert added["forward"] < 2 * (1 - cast) + cast / 2 + SMALL
        # One more for whole gradients on their way to be reduced.
        assert added["backward"] < SHARDS + 2 + 1 + SMALL
        assert max(added["validation"], added["end"]) < 1 + SMALL


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS[1:])
def test_validation_and_the_end_of_the_run_take_one_unit(gpus, strategy):
    for added in gpus(2)(peaks, strategy, None):
        assert max(added["validation"], added["end"]) < 1 + SMALL


def test_sddp_frees_other_ranks_gradients_during_backward(gpus):
    for added in gpus(2)(peaks, "stoke_oss_sddp", None):
        assert added["backward"] < SHARDS + DEPTH / 8 + 1 + SMALL
