"""The collectives and bytes of one step. docs/scaling.md rests on these counts."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.models.wide_blocks import BLOCKS, WIDTH, Blocks
from tests.support.traffic import RecordsTraffic
from tests.support.training import DISTRIBUTED, SHARDED, SHARDED_WEIGHTS, make_trainer

TENSORS, NUMEL = 2 * BLOCKS, BLOCKS * WIDTH * (WIDTH + 1)
AGREEMENT = 136  # bytes


def record(strategy, precision, accumulate, settings=None):
    """The batches of the sixth step, which has none of the exchanges of a run's start."""
    recorder = RecordsTraffic()
    if strategy == "stoke_deepspeed_zero3":
        # This model stands for a large one. Stage 3 would keep it gathered, since it is small and fits the prefetch.
        settings = {"param_persistence_threshold": 0, "prefetch_bucket_size": 0}
    arguments = {"max_epochs": 1, "gradient_clip_val": 1.0, "accumulate_grad_batches": accumulate}
    trainer = make_trainer(strategy, precision, settings=settings, callbacks=[recorder], **arguments)
    trainer.fit(Blocks(), DataLoader(torch.ones(7 * accumulate, WIDTH)))
    return recorder.batches[5 * accumulate : 6 * accumulate]


def expected(strategy, size):
    """For each kind of collective on weights or gradients: the calls, and their bytes as a multiple of the model's."""
    return {
        "stoke_ddp": {"allreduce": (1, 1)},
        "stoke_horovod": {"horovod": (TENSORS, 1)},
        "stoke_deepspeed": {"allreduce": (1, 1)},
        "stoke_oss": {"allreduce": (1, 1), "broadcast": (size, 1)},
        "stoke_oss_sddp": {"reduce": (size, 1), "broadcast": (size, 1)},
        "stoke_deepspeed_zero1": {"allreduce": (1, 1), "allgather": (1, 1)},
        "stoke_deepspeed_zero2": {"allreduce": (1, 1), "allgather": (1, 1)},
        # The last block stays gathered for backward.
        "stoke_fsdp": {"allgather": (2 * BLOCKS - 1, (2 * BLOCKS - 1) / BLOCKS), "reduce_scatter": (BLOCKS, 1)},
        "stoke_fairscale_fsdp": {"allgather": (2 * TENSORS, 2), "reduce_scatter": (1, 1)},
        "stoke_deepspeed_zero3": {"allgather": (2 * BLOCKS, 2), "reduce_scatter": (1, 1)},
    }[strategy]


def large_calls(batch, itemsize):
    large = {kind: [nbytes for nbytes in calls if not is_small(kind, nbytes)] for kind, calls in batch.items()}
    return {kind: (len(calls), sum(calls) / (NUMEL * itemsize)) for kind, calls in large.items() if calls}


def small_calls(batch):
    return sorted(nbytes for kind, calls in batch.items() for nbytes in calls if is_small(kind, nbytes))


def is_small(kind, nbytes):
    return kind in ("send", "allreduce") and nbytes <= AGREEMENT


@pytest.mark.pairwise("strategy")
@pytest.mark.parametrize(("size", "precision"), [(2, "stoke_apex_o2"), (4, None)])
@pytest.mark.parametrize("strategy", DISTRIBUTED)
def test_the_traffic_of_a_window_of_two_batches(ranks, strategy, size, precision):
    itemsize, agreement = 2 if precision else 4, [AGREEMENT]
    overflow = [4] if precision else []
    norm = [4 * size] if strategy in SHARDED and strategy != "stoke_oss" else []
    wanted = expected(strategy, size)
    # Those whose gradients stay sharded within a window reduce in every batch.
    within = wanted if strategy in SHARDED_WEIGHTS else {"allreduce": (1, 1)} if strategy.endswith("zero2") else {}
    for first, last in ranks(size)(record, strategy, precision, 2):
        assert (large_calls(first, itemsize), small_calls(first)) == (within, agreement)
        assert (large_calls(last, itemsize), small_calls(last)) == (wanted, overflow + norm + agreement)


class Adapted(Blocks):
    """As under LoRA, each block has frozen and trained weights. Within each, both passes note the gathers so far."""

    def __init__(self, recorder, trained):
        super().__init__()
        self.recorder = recorder
        for name, param in self.named_parameters():
            param.requires_grad_(name.endswith(trained))

    def on_train_start(self):
        for block in self.blocks:
            block[0].register_forward_hook(self.note_both_passes)

    def note_both_passes(self, _, __, output):
        self.note()
        output.register_hook(self.note)

    def on_train_batch_start(self, *_):
        self.gathered = []

    def note(self, *_):
        self.gathered.append(list(self.recorder.batches[-1]["allgather"]))


def gathers_in_the_second_step(trained, backend):
    model, settings = Adapted(recorder := RecordsTraffic(), trained), {"process_group_backend": backend}
    trainer = make_trainer("stoke_fsdp", settings=settings, callbacks=[recorder], max_epochs=1)
    trainer.fit(model, DataLoader(torch.ones(2, WIDTH)))
    return model.gathered


@pytest.mark.parametrize(("backend", "units"), [("gloo", [2, 3, 3, 4, 5, 5]), (None, [1, 2, 3, 3, 4, 5])])
@pytest.mark.parametrize("trained", ["weight", "bias"])
def test_one_whole_unit_is_prefetched_where_that_overlaps_computation(ranks, trained, backend, units):
    unit = [4 * WIDTH * WIDTH, 4 * WIDTH]
    assert ranks(2)(gathers_in_the_second_step, trained, backend) == [[count * unit for count in units]] * 2


def test_the_guards_cost_what_lightnings_own_does(ranks):
    [stock], [ours] = (ranks(2)(record, strategy, None, 1)[0] for strategy in ("ddp", "stoke_ddp"))
    assert stock == {"allreduce": [4 * NUMEL], "broadcast": [8]}
    assert ours == {"allreduce": [4 * NUMEL], "send": [AGREEMENT]}


def test_allowing_skipped_batches_costs_a_second_rank_agreement(ranks):
    [batch] = ranks(2)(record, "stoke_ddp", None, 1, {"allow_skipped_batches": True})[0]
    assert batch == {"allreduce": [4 * NUMEL], "send": [AGREEMENT] * 2}
