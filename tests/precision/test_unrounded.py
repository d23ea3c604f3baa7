"""With master weights, buffers and frozen weights keep their type, and modules that use them still run."""

import copy
import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.oracle import Recipe, snapshot, train
from tests.support.ranks import rank, world_size
from tests.support.training import (
    SHARDED_WEIGHTS,
    STRATEGIES,
    Model,
    assert_identical,
    assert_matches,
    fit,
    make_trainer,
)

WIDTH = 16
MASTERS = ["stoke_deepspeed_bf16", "stoke_apex_o2"]


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH), persistent=False)

    def forward(self, x):
        positions = torch.arange(x.shape[1], device=x.device).type_as(self.inv_freq) * 1399
        angles = torch.einsum("i,j->ij", positions, self.inv_freq).repeat(1, 2)
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = (3 * t * angles.cos() + torch.cat([-t[..., 8:], t[..., :8]], -1) * 3 * angles.sin() for t in (q, k))
        return checkpoint(F.scaled_dot_product_attention, q, k, v, use_reentrant=False)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0, batch_first=True, norm_first=True)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.register_buffer("table", torch.randn(1, 6, WIDTH))
        self.register_buffer("mask", torch.full((6, 6), -1e9).triu(1))

    def forward(self, x):
        x = self.layer(x + self.table, self.mask)
        return self.rnn(x, torch.zeros(1, len(x), WIDTH, dtype=x.dtype, device=x.device))[0]


class Filters(nn.Module):
    """Buffers as the weights of functions, and statistics."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = (
            nn.Conv1d(6, 6, 1, bias=False),
            nn.InstanceNorm1d(6, affine=True, track_running_stats=True),
        )
        self.register_buffer("blur", torch.rand(6, 1, 3))
        self.register_buffer("basis", torch.randn(WIDTH, WIDTH) / 4)

    def forward(self, x):
        return self.norm(F.conv1d(self.conv(x), self.blur, padding=1, groups=6)) @ self.basis


class FrozenParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.rnn = nn.Embedding(6, WIDTH), nn.LayerNorm(WIDTH), nn.LSTM(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 1)
        self.requires_grad_(False)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.norm(self.first(x) + self.words(torch.arange(6, device=x.device))) * self.gain
        return self.last(self.rnn(x.transpose(0, 1))[0].transpose(0, 1))


class Wrapper(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.outputs = net(), []
        self.inputs = torch.randn(4, 6, WIDTH)

    def training_step(self, batch):
        output = self.net(batch)
        self.outputs.append(output.detach().cpu())
        return (output - batch).square().mean()

    def train_dataloader(self):
        return DataLoader([self.inputs[rank() :: world_size()]] * 2, batch_size=None)

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], lr=0.01)

    def on_train_batch_end(self, *_):
        self.types = {t.dtype for t in (*self.net.buffers(), *self.parameters()) if not t.requires_grad}


def first_output(strategy, precision, net, compiled=False):
    module, reference = Wrapper(net), Wrapper(net)
    if compiled:
        module.net.compile(backend="aot_eager", fullgraph=strategy == "stoke_single")
    make_trainer(strategy, precision, max_epochs=1).fit(module)
    for tensor in (*module.buffers(), *module.parameters(), *module.outputs):
        assert type(tensor) in (torch.Tensor, nn.Parameter)
    exact = reference.net(reference.inputs[rank() :: world_size()]).detach()
    return float((module.outputs[0] - exact).norm() / exact.norm()), module.types - {torch.int64}


@pytest.mark.parametrize("precision", MASTERS)
@pytest.mark.parametrize("net", [Rotary, Positions, Filters, FrozenParts])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_output_is_off_by_the_rounding_of_the_weights_alone(run, strategy, net, precision):
    for error, types in run(first_output, strategy, precision, net):
        assert 0 < error < (0.02 if "bf16" in precision else 0.003)
        assert types == {torch.float32}


@pytest.mark.parametrize("net", [Rotary, Filters])
def test_compiled(net):
    error, _ = first_output("stoke_single", "stoke_deepspeed_bf16", net, compiled=True)
    assert 0 < error < 0.02


class FrozenFrequencies(Rotary):
    def __init__(self):
        super().__init__()
        self.inv_freq = nn.Parameter(self.inv_freq, requires_grad=False)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_fsdp"])
def test_frequencies_in_a_frozen_parameter_stay_exact(run, strategy, compiled):
    for error, _ in run(first_output, strategy, "stoke_deepspeed_bf16", FrozenFrequencies, compiled):
        assert 0 < error < 0.02


def test_o3_rounds_them_too():
    error, types = first_output("stoke_single", "stoke_apex_o3", Rotary)
    assert error > 0.03 and types == {torch.float16}


def lerp(teacher, student):
    for slow, fast in zip(teacher, student, strict=True):
        slow.lerp_(fast, 0.004)


def foreach(teacher, student):
    torch._foreach_lerp_([slow.data for slow in teacher], [fast.data for fast in student], 0.004)


def assigned(teacher, student):
    for slow, fast in zip(teacher, student, strict=True):
        slow.data = slow.data * 0.996 + fast.data * 0.004


class Distilled(Wrapper):
    """The student stands still, 5% away from the teacher. A step of the teacher is far below bf16's resolution."""

    def __init__(self, update):
        super().__init__(lambda: nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))))
        self.teacher, self.update = copy.deepcopy(self.net).requires_grad_(False), update
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            fast.data = fast.data.bfloat16().float()
            slow.data = fast.data * 1.05

    def training_step(self, batch):
        self.outputs.append(self.teacher(batch).cpu())
        return 0 * (self.net(batch) - self.teacher(batch)).square().mean()

    def train_dataloader(self):
        return DataLoader([self.inputs] * 50, batch_size=None)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.update([*self.teacher.parameters()], [*self.net.parameters()])


def distil(strategy, precision, update, settings=None, kind=Distilled):
    module = kind(update)
    make_trainer(strategy, precision, settings=settings, max_epochs=1).fit(module)
    return snapshot(module.teacher), module.outputs[0], module.outputs[-1]


def assert_followed(results, update=lerp):
    reference = Distilled(lerp)
    start = snapshot(reference.teacher)
    for _ in range(50):
        reference.on_train_batch_end()
    assert_identical(*(state for state, *_ in results))
    state, first, last = results[0]
    for key, end in snapshot(reference.teacher).items():
        # That one multiplies the student's weight in bf16. The whole of it is 20 times as large as the distance.
        limit = 20 * 2**-8 if update is assigned else 1e-3
        assert (state[key] - end).norm() < limit * (start[key] - end).norm()
    exact = reference.teacher(reference.inputs)
    assert (last - exact).norm() < 0.5 * (first - exact).norm(), "forward uses the new weights"


@pytest.mark.parametrize("update", [lerp, foreach, assigned])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_momentum_teacher_follows_its_student(run, strategy, update):
    assert_followed(run(distil, strategy, "stoke_deepspeed_bf16", update), update)


@pytest.mark.parametrize("strategy", SHARDED_WEIGHTS[:2])
def test_also_with_compute_dtype(run, strategy):
    assert_followed(run(distil, strategy, None, lerp, {"compute_dtype": "bfloat16"}))


class NeverFrozen(Distilled):
    """As a target network often is: it requires gradients, and is in no optimizer."""

    def __init__(self, update):
        super().__init__(update)
        self.teacher.requires_grad_()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.outputs[-1] = self.outputs[-1].detach()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), lr=0.01)


@pytest.mark.parametrize("strategy", ["stoke_single", "stoke_oss_sddp", "stoke_fsdp"])
def test_a_teacher_that_no_optimizer_holds_counts_as_frozen(run, strategy):
    assert_followed(run(distil, strategy, "stoke_deepspeed_bf16", lerp, kind=NeverFrozen))


class Copies(Wrapper):
    def on_train_batch_end(self, *_):
        self.twin, self.state = copy.deepcopy(self.net), pickle.loads(pickle.dumps(self.net.state_dict()))
        self.outputs = [self.twin(self.inputs), self.net(self.inputs)]


def test_a_copy_of_the_module_runs_and_its_state_pickles_as_plain_tensors():
    module = Copies(FrozenParts)
    make_trainer("stoke_single", "stoke_deepspeed_bf16", max_epochs=1).fit(module)
    assert_identical(*module.outputs)
    assert {type(value) for value in module.state.values()} == {torch.Tensor}


class Unfreezes(Model):
    def on_train_epoch_start(self):
        unfreeze(self.net, self.trainer.optimizers[0], 6 * self.current_epoch)


def unfreeze(net, optimizer, batch):
    if batch == 6:
        optimizer.add_param_group({"params": [net.hidden[0].bias.requires_grad_()]})


def test_an_fp32_weight_that_is_unfrozen_stays_out_of_half_precision_buckets(run):
    with pytest.warns(UserWarning, match="1 parameters were unfrozen"):
        states = run(fit, "stoke_oss_sddp", "stoke_apex_o2", model=Unfreezes, settings={"reduce_buffer_size": 2**20})
    assert_matches(train(Recipe(), before_batch=unfreeze), states, "stoke_apex_o2")
