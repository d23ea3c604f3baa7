"""A run with the callbacks that report norms and activations, and the values of a plain loop."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import stoke_lightning as stoke
from stoke_lightning.callbacks import (
    CheckLoss,
    Checkpoint,
    ComputeNorm,
    DumpActivations,
    Listener,
    LogInputSummaries,
    LogOptimizerParamGroup,
)
from tests.support.logs import logged
from tests.support.oracle import Net, Recipe, global_batches, snapshot, train
from tests.support.ranks import rank, world_size
from tests.support.training import Model, assert_identical, fit, make_trainer

RECIPE = Recipe(batches=4, epochs=2, accumulate=2, clip=0.1, one_cycle=True)
ALL = ["mean", "std", "min", "max", "norm", "count"]


def summary(name, tensor):
    x = tensor.detach().double()
    values = x.mean(), x.std(correction=0), x.min(), x.max(), x.norm(), x.numel()
    return {f"{name}/{key}": float(value) for key, value in zip(ALL, values, strict=True)}


def norm(tensors):
    return float(torch.cat([tensor.double().flatten() for tensor in tensors]).norm())


def plain_values():
    """By step: what should be logged, and the outputs of `hidden.0` for each batch."""
    net, outputs = Net(), []
    net.hidden[0].register_forward_hook(lambda _, __, output: outputs.append(output.detach()))
    reference = train(RECIPE, net=net)
    names = [name for name, param in net.named_parameters() if param.requires_grad]
    steps = {}
    for step in (1, 3):
        weights = {name: reference.weights[step - 1][name] for name, _ in net.named_parameters()}
        grads = dict(zip(names, reference.gradients[step], strict=True))
        values = {}
        for kind, tensors in (("weight_norm", weights), ("grad_norm", grads)):
            layers = defaultdict(list)
            for name, tensor in tensors.items():
                layers["net." + name.rpartition(".")[0]].append(tensor)
            layers["net.head"].append(tensors["embedding.weight"])
            layers["total"] = tensors.values()
            values |= {f"{kind}/{layer}": norm(its) for layer, its in layers.items()}
        for column, parts in enumerate(zip(*global_batches(4)[2:], strict=True)):
            values |= summary(f"input/{column}", torch.cat(parts))
        values |= summary("net.hidden.0", torch.cat(outputs[2 * step : 2 * step + 2]))
        values |= summary("net.head.weight", weights["embedding.weight"])
        values |= summary("net.features.bias.grad", grads["features.bias"])
        values |= {f"lr/{group}": rate for group, rate in enumerate(reference.rates[step])}
        steps[step] = values | {"weight_decay/0": 0.0, "weight_decay/1": 0.05}
    return steps, outputs, reference


def watchers(folder, every_n_steps=None):
    return [
        ComputeNorm(every_n_steps),
        LogInputSummaries(every_n_steps, statistics=ALL),
        Listener(["*.hidden.0", "*head.weight", "*features.bias.grad"], every_n_steps, statistics=ALL),
        LogOptimizerParamGroup(["lr", "weight_decay"], every_n_steps),
        DumpActivations("*.hidden.0", folder, every_n_steps=every_n_steps or 1, buffer_steps=3),
        CheckLoss(every_n_steps),
    ]


class TakesNorms(Model):
    def on_train_end(self):
        self.norms = [float(stoke.weight_norm(self)), float(stoke.weight_norm(self.net.hidden, "inf"))]


def watch(strategy, precision, folder, accelerator="cpu"):
    model, logger = TakesNorms(RECIPE), CSVLogger(folder, "", "")
    arguments = {"logger": logger, "log_every_n_steps": 2, "callbacks": watchers(folder), "accelerator": accelerator}
    make_trainer(strategy, precision, RECIPE, **arguments).fit(model)
    unwatched = fit(strategy, precision, RECIPE, accelerator=accelerator)
    return snapshot(model.net), unwatched, [*model.norms, float(stoke.weight_norm(model))]


def assert_watched(results, folder, precision):
    steps, outputs, reference = plain_values()
    close = {"rel": 1e-4, "abs": 1e-6} if precision is None else {"rel": 1e-2, "abs": 2e-3}
    for key in steps[1]:
        assert logged(folder, key) == pytest.approx({step: values[key] for step, values in steps.items()}, **close), key
    total = norm(value for name, value in reference.end.items() if name not in ("shift", "head.weight"))
    largest = max(float(value.abs().max()) for name, value in reference.end.items() if "hidden" in name)
    for number, (watched, unwatched, norms) in enumerate(results):
        assert_identical(watched, unwatched)
        assert norms == pytest.approx([total, largest, total], **close)
        first, rest = (np.load(folder / f"rank{number}_steps{span}.npz") for span in ("0-2", "3-3"))
        dumped = {**first, **rest}
        assert list(dumped) == [f"step{step}/net.hidden.0{call}" for step in range(4) for call in ("", "#1")]
        for array, output in zip(dumped.values(), outputs, strict=True):
            assert array == pytest.approx(output[number :: len(results)].numpy(), abs=5 * close["abs"])


class GoesBad(Model):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def training_step(self, batch):
        loss = super().training_step(batch)
        if self.global_step != 2 or rank() != world_size() - 1:
            return loss
        return loss.expand(2) if self.fault == "shape" else loss * self.fault


def go_bad(strategy, fault, every_n_steps=None, folder=None, accelerator="cpu"):
    model, savers = GoesBad(fault), [Checkpoint(folder, every_n_steps=2)] if folder else []
    arguments = {"enable_checkpointing": bool(folder), "accelerator": accelerator}
    trainer = make_trainer(strategy, callbacks=[CheckLoss(every_n_steps), *savers], **arguments)
    with pytest.raises(ValueError, match="The loss is") as error:
        trainer.fit(model)
    return str(error.value), trainer.global_step, all(param.isfinite().all() for param in model.parameters())
