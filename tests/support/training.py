"""The oracle's model as an ordinary LightningModule, and Trainers for it."""

import copy
import pickle

import lightning as L
import torch
from torch.utils.data import DataLoader

import stoke_lightning as stoke
from stoke_lightning.sharding.tensor import ShardedTensor
from tests.support.oracle import FP32, HALF, Net, Recipe, apart, between, global_batches, loss_of, snapshot
from tests.support.ranks import accelerator_name, rank, world_size

CLASSES = {
    "stoke_single": stoke.StokeSingleStrategy,
    "stoke_ddp": stoke.StokeDDPStrategy,
    "stoke_oss": stoke.StokeOSSStrategy,
    "stoke_oss_sddp": stoke.StokeOSSSDDPStrategy,
    "stoke_fsdp": stoke.StokeFSDPStrategy,
    "stoke_fairscale_fsdp": stoke.StokeFairScaleFSDPStrategy,
    "stoke_horovod": stoke.StokeHorovodStrategy,
    **{f"stoke_deepspeed{end}": stoke.StokeDeepSpeedStrategy for end in ("", "_zero1", "_zero2", "_zero3")},
}
STRATEGIES = list(CLASSES)
DISTRIBUTED = STRATEGIES[1:]
OSS = ["stoke_oss", "stoke_oss_sddp"]
FSDP = ["stoke_fsdp", "stoke_fairscale_fsdp"]
ZERO = [f"stoke_deepspeed_zero{stage}" for stage in (1, 2, 3)]
# A rank holds a part of the optimizer state; its parts are shards of tensors; its weights are shards too.
SHARDED = [*OSS, *FSDP, *ZERO]
SHARDED_TENSORS = [*FSDP, *ZERO]
SHARDED_WEIGHTS = [*FSDP, "stoke_deepspeed_zero3"]
# See `assert_matches`.
ROUNDING = 2


def pairs(strategies, precisions, also):
    """Each strategy with `precisions`, and with `also` where the step runs on whole tensors under torch or FairScale.

    For features that other engines meet only through the shared step. `test_every_pair` covers the rest of the matrix.
    """
    first = ("auto", "ddp", "stoke_single", "stoke_ddp", *OSS)
    return [(s, precision) for s in strategies for precision in (*precisions, *(also if s in first else ()))]


def tolerance(precision):
    return FP32 if precision in (None, "32-true", "64-true", "stoke_apex_o0") else HALF


def my_batches(count, equal_parts=False):
    """This rank's rows of each global batch."""
    batches = [[column[rank() :: world_size()] for column in batch] for batch in global_batches(count, equal_parts)]
    return DataLoader(batches, batch_size=None)


class Model(L.LightningModule):
    def __init__(self, recipe=None, seed=0):
        super().__init__()
        self.recipe = recipe or Recipe()
        self.net = Net(self.recipe.batchnorm, seed)

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", loss_of(self.net, batch), sync_dist=True)

    def predict_step(self, batch):
        return self.net(*batch[:2])

    def train_dataloader(self):
        return my_batches(self.recipe.batches, self.recipe.equal_parts)

    def val_dataloader(self):
        return my_batches(1)

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        optimizer = self.recipe.make_optimizer(self.net)
        if not self.recipe.one_cycle:
            return optimizer
        scheduler = self.recipe.make_scheduler(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def make_trainer(strategy, precision=None, recipe=None, settings=None, settle=True, **arguments):
    recipe = recipe or Recipe()
    settings = dict(settings or {})
    if recipe.clip_by not in (2.0, "value"):
        settings["clip_norm_type"] = recipe.clip_by
    if settings and strategy in ZERO:
        settings["stage"] = int(strategy[-1])
    defaults = {
        "accelerator": accelerator_name(),
        "devices": world_size(),
        "max_epochs": recipe.epochs,
        "accumulate_grad_batches": recipe.accumulate,
        "gradient_clip_val": recipe.clip,
        "gradient_clip_algorithm": "value" if recipe.clip_by == "value" else None,
        "sync_batchnorm": recipe.batchnorm and world_size() > 1,
        "use_distributed_sampler": False,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(
        strategy=CLASSES[strategy](**settings) if settings else strategy,
        precision=precision,
        **{**defaults, **arguments},
    )
    # A scale of 65536 overflows at first, and rightly skips steps that the oracle takes.
    if settle and isinstance(precision, str) and getattr(trainer.scaler, "dynamic", False):
        trainer.scaler.init_scale = 1024.0
    return trainer


def fit(strategy, precision=None, recipe=None, model=Model, **arguments):
    """The weights after a fit."""
    module = model(recipe)
    make_trainer(strategy, precision, recipe, **arguments).fit(module)
    return snapshot(module.net)


def whole_snapshot(module):
    """In the middle of a run."""
    with stoke.full_weights(module):
        return snapshot(module)


def assert_identical(*states):
    for state in states[1:]:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


def assert_matches(reference, states, precision=None):
    """Every rank has the same weights, and each tensor is the reference's, as are all of them together.

    In half precision, rounding alone takes a plain loop's small tensors beyond the tolerance. Such a tensor may end up
    to `ROUNDING` times as far from the reference as it does there.
    """
    assert_identical(*states)
    state, limit = states[0], tolerance(precision)
    assert reference.overall_error(state) < limit
    wrong = {key: error for key, error in reference.errors(state).items() if not error < limit}
    if wrong and limit == HALF and reference.again:
        first, second = _two_roundings(reference, precision.lower(), len(states))
        assert between(reference.start, first).overall_error(second) < ROUNDING * HALF, "that is not rounding alone"
        for key in list(wrong):
            if apart(state[key], reference.end[key]) <= ROUNDING * apart(first[key], second[key]):
                del wrong[key]
    assert not wrong, f"errors beyond {limit}, as a share of the distance that training moved each tensor: {wrong}"


def _two_roundings(reference, precision, ranks):
    """The ends of two plain loops, which differ in rounding as the reference and a run in this precision may."""
    half = torch.bfloat16 if "bf16" in precision else torch.float16
    if any(value.dtype == half for value in reference.end.values()):
        return reference.again(parts=1).end, reference.again(parts=2).end
    if precision.endswith(("-true", "o3")):
        return reference.again().end, reference.again(dtype=half).end
    kind = "masters" if "deepspeed" in precision or precision.endswith("o2") else "autocast"
    return reference.again().end, reference.again(parts=ranks, **{kind: half}).end


def held_of(tensor):
    """The memory that this rank has of a parameter, a gradient or an entry of an optimizer's state."""
    return tensor.value.local if isinstance(tensor, ShardedTensor) else tensor


def assert_plain(model):
    assert model.dtype == torch.float32
    assert model.net.head.weight is model.net.embedding.weight
    for tensor in (*model.parameters(), *model.buffers()):
        assert tensor.dtype == torch.float32
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    for module, fresh in zip(model.net.modules(), Net().modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(fresh), vars(fresh).keys())
        assert not (module._forward_hooks or module._forward_pre_hooks or module._state_dict_pre_hooks)
    assert not any(vars(param) for param in model.parameters())
    assert "forward" not in vars(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(snapshot(model), snapshot(twin))
    # A hook that an engine left behind would wait here for the other ranks, or drop a gradient.
    if rank() == 0:
        loss_of(model.net, global_batches(1)[0]).backward()
        assert all(param.grad is not None for param in model.parameters() if param.requires_grad)
        model.zero_grad()
