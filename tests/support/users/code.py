"""Modules that read or write their parameters and gradients."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from tests.support.ranks import rank
from tests.support.users.modules import PROBE, Small, User, batches, fit_user

USERS = []


def user(kind):
    USERS.append(kind)
    return kind


class Manual(User):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class Validates(User):
    def val_dataloader(self):
        return batches(2)

    def validation_step(self, rows):
        self.see("output", self.net(PROBE.to(self.device)))


# Gradients


@user
class ClipsBeforeTheStep(User):
    def on_before_optimizer_step(self, optimizer):
        self.see("norm", clip_grad_norm_(self.parameters(), 0.1))


@user
class ClipsWhileAccumulating(User):
    arguments = {"accumulate_grad_batches": 2}  # noqa: RUF012

    def on_after_backward(self):
        self.see("norm", clip_grad_norm_(self.parameters(), 0.5, norm_type="inf"))
        clip_grad_value_(self.net.blocks.parameters(), 0.05)


@user
class ClipsInAGan(Manual):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(1, 7), nn.Tanh(), nn.Linear(7, 1))

    def training_step(self, rows):
        real = rows[:, :1]
        losses = (
            lambda: F.softplus(-self.critic(self.net(rows))).mean(),
            lambda: (F.softplus(self.critic(self.net(rows).detach())) + F.softplus(-self.critic(real))).mean(),
        )
        for optimizer, part, loss in zip(self.optimizers(), (self.net, self.critic), losses, strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss())
                clip_grad_norm_(part.parameters(), 0.1)
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.9) for part in (self.net, self.critic)]


@user
class LogsNorms(User):
    def on_before_optimizer_step(self, optimizer):
        self.see("gradients", grad_norm(self, 2))
        self.log("weight", self.net.blocks[0].fc.weight.norm())
        self.see("count", sum(p.numel() for p in self.parameters()))

    def on_train_batch_end(self, *_):
        self.see("logged", float(self.trainer.callback_metrics["weight"]))
        self.see("scale", self.net.scale.exp().item())
        self.see("text", float(f"{self.net.blocks[1].gain.data:.3f}"))
        self.see("state", self.optimizers().state[self.net.first.weight]["momentum_buffer"].tolist())


@user
class DropsBadGradients(User):
    def training_step(self, rows):
        if self.global_step == 2:
            spoil = torch.zeros(7, device=self.device).index_fill(0, torch.tensor(6, device=self.device), torch.nan)
            self.hook = self.net.blocks[2].fc.bias.register_hook(lambda grad: grad + spoil)
        return self.loss(rows)

    def on_after_backward(self):
        if not all(p.grad.isfinite().all() for p in self.parameters()):
            self.hook.remove()
            self.zero_grad()


@user
class AssignsGradients(Manual):
    def training_step(self, rows):
        params = list(self.parameters())
        for param, grad in zip(params, torch.autograd.grad(self.loss(rows), params), strict=True):
            param.grad = grad
        self.optimizers().step()
        self.net.first.weight.grad = None
        self.see("cleared", self.net.first.weight.grad is None)


@user
class AddsAPlainBackward(Manual):
    def training_step(self, rows):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(rows))
        self.loss(2 * rows).mul(0.1).backward()
        self.see("norm", clip_grad_norm_(self.parameters(), 1.0))
        self.net.head.weight.grad = self.net.head.weight.grad * 2
        self.net.blocks[0].fc.weight.grad.data = self.net.blocks[0].fc.weight.grad.data.flip(0)
        self.optimizers().step()


@user
class HooksItsGradients(User):
    def __init__(self):
        super().__init__()
        for param in self.parameters():
            param.register_post_accumulate_grad_hook(lambda param: param.grad.clamp_(-0.05, 0.05) is None or None)


# Weights


@user
class EditsElements(User):
    def on_fit_start(self):
        self.net.blocks[0].fc.bias.data[0] = 5

    def on_before_optimizer_step(self, optimizer):
        self.net.blocks[1].fc.weight.grad[:4] = 0

    def on_train_batch_start(self, *_):
        with torch.no_grad():
            weight = self.net.blocks[2].out.weight
            weight.div_(weight.norm(dim=1, keepdim=True))

    def on_train_batch_end(self, *_):
        self.net.first.weight.data[0] = 0
        vector = parameters_to_vector(self.net.head.parameters()).detach()
        vector_to_parameters(vector * 0.99, self.net.head.parameters())


@user
class TakesSharpnessAwareSteps(Manual):
    def training_step(self, rows):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(rows))
        with torch.no_grad():
            scale = 0.05 / torch.stack([p.grad.norm() for p in self.parameters()]).norm()
            nudges = [p.grad * scale for p in self.parameters()]
            torch._foreach_add_(list(self.parameters()), nudges)
        optimizer.zero_grad()
        self.manual_backward(self.loss(rows))
        for param, nudge in zip(self.parameters(), nudges, strict=True):
            param.data.sub_(nudge)
        optimizer.step()
        optimizer.zero_grad()


@user
class ClampsWithinTheStep(User):
    def __init__(self):
        super().__init__()
        self.net.blocks[1].register_forward_pre_hook(self.within_a_call)

    def within_a_call(self, block, _):
        block.fc.weight.data.clamp_(-0.3, 0.3)
        block.out.weight[1].data.zero_()
        with torch.no_grad():
            block.fc.bias.mul_(0.9)

    def training_step(self, rows):
        self.net.scale.data.clamp_(0.08, 0.12)
        hidden = self.net.first(rows)
        with torch.no_grad():
            self.net.head.bias.clamp_(max=0.0)
        return self.loss(rows) + hidden.square().mean()


@user
class AddsPenalties(User):
    def training_step(self, rows):
        loss = self.loss(rows)
        (slope,) = torch.autograd.grad(loss, self.net.blocks[1].fc.weight, retain_graph=True)
        self.see("shape", tuple(slope.shape))
        weight = self.net.blocks[0].fc.weight
        penalty = sum(p.square().sum() for p in self.parameters()) + (weight @ weight.T).abs().mean()
        return loss + 0.01 * penalty + self.net.blocks[2].gain.exp()


@user
class HasAMomentumEncoder(User):
    def __init__(self):
        super().__init__()
        self.teacher = Small(seed=1).requires_grad_(False)

    def training_step(self, rows):
        student = self.net(rows)
        with torch.no_grad():
            before = self.teacher(rows)
            for old, new in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                old.data = 0.7 * old.data + 0.3 * new.data
            after = self.teacher(rows)
        return (student - before - after - 1).square().mean()


@user
class BypassesItsBlocks(User):
    def training_step(self, rows):
        first, second, third = self.net.blocks
        hidden = second.forward(first.out(first.encode(F.linear(rows, self.net.first.weight, self.net.first.bias))))
        hidden = third.out(F.linear(hidden, third.fc.weight).tanh() + third.fc(hidden))
        return (self.net.head(hidden) - 1).square().mean()


@user
class RenormalisesAnEmbedding(Validates):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(31, 3, max_norm=1.0)

    def training_step(self, rows):
        return self.loss(rows + self.table((rows[:, 0] * 4 + 15).long()))

    def validation_step(self, rows):
        self.table((rows[:, 1] * 5 + 15).long())


@user
class LeavesParametersOut(User):
    """One that no rank uses, and one that only some batches use, on some ranks."""

    arguments = {"accumulate_grad_batches": 2}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.pooler, self.rare = nn.Linear(5, 5), nn.Parameter(torch.ones(3))

    def training_step(self, rows):
        chosen = rows[rows[:, 0] > 1.6]
        return self.loss(rows) + ((chosen * self.rare).sum() / len(rows) if len(chosen) else 0)


@user
class CheckpointsABlockTwice(User):
    def training_step(self, rows):
        hidden = self.net.first(rows)
        for index in (0, 1, 0, 2):
            hidden = checkpoint(self.net.blocks[index], hidden, use_reentrant=True)
        return (self.net.head(hidden) * self.net.scale - 1).square().mean()


# Averages that are kept by hand, and swapped in for validation


@user
class AveragesInADict(Validates):
    def on_train_start(self):
        if not hasattr(self, "shadow"):
            self.shadow = {name: p.detach().clone() for name, p in self.named_parameters()}

    def on_train_batch_end(self, *_):
        for name, param in self.named_parameters():
            self.shadow[name] = self.shadow[name].to(self.device).mul_(0.8).add_(param.data, alpha=0.2)

    def on_validation_start(self):
        self.backup = {name: p.data for name, p in self.named_parameters()}
        for name, param in self.named_parameters():
            param.data = self.shadow[name]

    def on_validation_end(self):
        for name, param in self.named_parameters():
            param.data = self.backup[name]

    def on_train_end(self):
        self.see("average", self.shadow)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shadow"] = self.shadow

    def on_load_checkpoint(self, checkpoint):
        self.shadow = checkpoint["shadow"]


@user
class AveragesInACopy(Validates):
    def on_train_start(self):
        self.kept = [copy.deepcopy(self.net).requires_grad_(False)]

    def on_train_batch_end(self, *_):
        for old, new in zip(self.kept[0].state_dict().values(), self.net.state_dict().values(), strict=True):
            old.copy_(0.8 * old + 0.2 * new)

    def on_validation_epoch_start(self):
        self.backup = copy.deepcopy(self.net.state_dict())
        self.net.load_state_dict(self.kept[0].state_dict())

    def on_validation_epoch_end(self):
        self.net.load_state_dict(self.backup)
        self.see("copy", self.kept[0](PROBE.to(self.device)))

    def on_fit_end(self):
        self.see("afterwards", self.kept[0].cpu()(PROBE))


@user
class AveragesInBuffers(User):
    def __init__(self):
        super().__init__()
        self.register_buffer("early", torch.zeros(7, 5))
        self.register_buffer("assigned", torch.zeros(7, 5))

    def on_train_start(self):
        self.register_buffer("late", self.net.first.weight.detach().clone())

    def on_train_batch_end(self, *_):
        self.early.lerp_(self.net.blocks[0].fc.weight.detach(), 0.2)
        self.late.lerp_(self.net.first.weight.detach(), 0.2)
        self.assigned.data = self.net.blocks[1].fc.weight.data.clone()


@user
class KeepsEqualTensors(User):
    """They differ only by the plain tensors that were written into them."""

    def on_train_start(self):
        self.pair = [torch.zeros_like(self.net.first.weight) for _ in range(2)]

    def on_train_batch_end(self, *_):
        for number, tensor in enumerate(self.pair):
            tensor.add_(torch.full((5, 3), 1.0 + number, device=self.device))
        self.see("rows", [tensor[4].tolist() for tensor in self.pair])
        if rank() == 0:
            self.see("alone", [tensor[3].tolist() for tensor in self.pair])


@user
class AveragesOverRanksByHand(User):
    def on_before_optimizer_step(self, optimizer):
        for param in self.net.blocks[0].parameters() if self.trainer.world_size > 1 else ():
            dist.all_reduce(param.grad)
            param.grad /= self.trainer.world_size
            dist.broadcast(param.data, 0)


@user
class LearnsToLearn(Validates):
    def training_step(self, rows):
        loss, params = self.loss(rows), dict(self.net.named_parameters())
        probe = PROBE.to(self.device)
        slopes = torch.autograd.grad(self.loss(probe), list(params.values()), create_graph=True)
        adapted = {name: param - 0.1 * slope for (name, param), slope in zip(params.items(), slopes, strict=True)}
        loss = loss + self.loss(rows, lambda rows: torch.func.functional_call(self.net, adapted, rows))
        return loss + torch.func.grad(lambda rows: self.net(rows).sum())(probe).square().mean()

    def validation_step(self, rows):
        halved = {name: param / 2 for name, param in self.net.named_parameters()}
        self.see("halved", torch.func.functional_call(self.net, halved, PROBE.to(self.device)))
        super().validation_step(rows)


@user
class AssignsDataBeforeTheStep(User):
    def on_before_optimizer_step(self, optimizer):
        weight = self.net.blocks[0].fc.weight
        self.before, weight.data = weight.data, weight.data * 0.9

    def on_train_batch_end(self, *_):
        self.see("before", self.before.clone())


@user
class AssignsDataBeforeBackward(User):
    """Backward uses the old values where autograd has saved a view of the weight, and else the new ones."""

    def __init__(self):
        super().__init__()
        self.net.blocks[2].out.register_forward_hook(lambda layer, *_: self.shrink(layer))

    def shrink(self, module):
        for param in module.parameters():
            param.data = param.data * 0.9

    def training_step(self, rows):
        loss = self.loss(rows)
        self.shrink(self.net)
        return loss + self.loss(-rows)


@user
class KeepsTheLastGradient(User):
    last = None

    def on_train_batch_end(self, *_):
        if self.last is not None:
            self.see("change", (self.net.first.weight.grad - self.last).norm())
        self.last = self.net.first.weight.grad.detach()


@user
class SavesInTheBackground(User):
    def on_train_start(self):
        self.pool, self.saves = ThreadPoolExecutor(1), []

    def on_train_batch_end(self, *_):
        if rank() == 0 or self.global_step % 2:
            copies = {name: (p.detach().clone(), p.grad.clone()) for name, p in self.net.blocks[0].named_parameters()}
            self.saves.append((self.global_step, self.pool.submit(pickle.dumps, copies)))

    def on_train_end(self):
        self.seen |= {step: pickle.loads(save.result()) for step, save in self.saves}
        self.pool.shutdown()


@user
class Prunes(User):
    def configure_callbacks(self):
        return callbacks.ModelPruning("l1_unstructured", amount=0.2, apply_pruning=lambda epoch: epoch == 0)


@user
class UsesWeightAveraging(Validates):
    def configure_callbacks(self):
        return callbacks.WeightAveraging()


@user
class UsesStochasticWeightAveraging(User):
    arguments = {"max_epochs": 3}  # noqa: RUF012

    def configure_callbacks(self):
        return callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=1, annealing_epochs=1)


@user
class Unfreezes(User):
    def configure_callbacks(self):
        class Finetuning(callbacks.BaseFinetuning):
            def freeze_before_training(self, module):
                self.freeze(module.net.blocks[:2])

            def finetune_function(self, module, epoch, optimizer):
                if epoch == 1:
                    self.unfreeze_and_add_param_group(module.net.blocks[:2], optimizer, lr=0.02)

        return Finetuning()

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=0.01, eps=1e-3)


# Calls outside a step, and code that one rank runs alone


def generate(net, length):
    rows = PROBE.to(net.scale.device)
    for _ in range(length):
        rows = rows.roll(1, 1) + net(rows).tanh()
    return rows


@user
class GeneratesInHooks(User):
    def on_train_epoch_end(self):
        self.see("all", generate(self.net, 2))
        if rank() == 0:
            with torch.inference_mode():
                self.see("alone", generate(self.net, 3).clone())


@user
class GeneratesLongerOnOneRank(User):
    def training_step(self, rows):
        with torch.no_grad():
            generated = generate(self.net, 3 if rank() == 0 else 1 + self.global_step % 2)
        if rank() == 0:
            self.see("generated", generated)
        loss = self.loss(rows)
        if rank() == 0 and self.global_step % 2:
            self.see("with gradients", generate(self.net, 1))
        if self.global_step > 3 and self.trainer.world_size > 1:
            dist.all_reduce(torch.ones(1, device=self.device))
        return loss


@user
class ReadsOnOneRank(Validates):
    def on_after_backward(self):
        if rank() == 0:
            self.see("gradients", {name: p.grad.abs().mean() for name, p in self.named_parameters()})
            self.see("kept", self.net.blocks[0].fc.weight.grad * 2)

    def on_train_batch_end(self, *_):
        if rank() == 0:
            self.see("weights", {name: p.detach().clone() for name, p in self.named_parameters()})
        for param in self.parameters():
            param.data.mul_(0.99)

    def on_validation_epoch_end(self):
        if rank() == 0:
            torch.save([self.state_dict(), dict(self.net.named_parameters())], file := io.BytesIO())
            for name, saved in zip("ab", torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
                self.see(name, dict(saved))


@user
class ReadsWhileTheOthersWait(User):
    def on_train_end(self):
        if rank() == 0:
            self.see("array", self.net.blocks[0].fc.weight.detach().cpu().numpy().tolist())
        if self.trainer.world_size > 1:
            dist.barrier()


@user
class TriesOtherWeightsOnOneRank(User):
    def on_train_start(self):
        self.first = copy.deepcopy(self.net.state_dict())

    def on_train_epoch_end(self):
        if rank() == 0:
            backup = copy.deepcopy(self.net.state_dict())
            self.net.load_state_dict(self.first)
            self.see("earlier", generate(self.net, 1))
            self.net.load_state_dict(backup)
            self.loss(PROBE.to(self.device)).backward()  # as for a saliency map


@user
class IsCompiled(User):
    def __init__(self):
        super().__init__()
        torch.compiler.reset()
        self.penalty = torch.compile(lambda: self.net.blocks[0].fc.weight.square().sum(), backend="eager")

    def training_step(self, rows):
        return self.loss(rows) + 0.1 * self.penalty()


@cache
def in_one_process(kind):
    return fit_user("auto", kind)
