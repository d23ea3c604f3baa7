"""The entries of a checkpoint that come from a run: whole weights, optimizer state, and our own section."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch.optim import Optimizer
from typing_extensions import override

from stoke_lightning.checkpoint.optimizer import (
    gather_optimizer_state,
    load_optimizer_state,
    parameter_names,
    with_names,
)
from stoke_lightning.checkpoint.peers import Peers
from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.checkpoint.section import (
    FSDP_SCALER,
    STOCK_SCALER,
    NotACheckpoint,
    section_to_read,
    section_to_write,
)
from stoke_lightning.checkpoint.storage.mapped import ReleasingCopies
from stoke_lightning.checkpoint.storage.reading import check_checkpoint, is_unchecked_file, reusing_checks
from stoke_lightning.checkpoint.storage.records import checking_together
from stoke_lightning.checkpoint.weights import gather_weights, load_weights, with_masters
from stoke_lightning.distributed.places import by_rank
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.trainer.finetuning import loading
from stoke_lightning.trainer.patches import checked_subclass
from stoke_lightning.trainer.resume.restore import counters_of
from stoke_lightning.trainer.run import Run


@contextmanager
def naming_the_file(path: str | Path | None) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if path is None or type(error) not in (RuntimeError, ValueError):
            raise
        raise type(error)(f"{path} does not fit this run. {error}") from error


@contextmanager
def sharing_the_check(strategy: Any, path: str | Path | None) -> Iterator[None]:
    """Around opening it, where each rank would read all of a local file. Every rank must enter it, with any path."""
    with reusing_checks():
        abstains = not (path and is_unchecked_file(path))
        if strategy.agree_on("the check of a checkpoint", int(abstains)) == [0] and path:
            with suppress(NotACheckpoint):  # opening it raises that, unless a subclass of the plugin can read it
                check_checkpoint(path, strategy.peers())
        yield


def agree_on_checkpoint(strategy: Any, path: object, checkpoint: Mapping[str, Any], fingerprint: int) -> None:
    """Machines may have different files at one path, and only some may find one to resume from."""
    progress = f"step {checkpoint.get('global_step')} of epoch {checkpoint.get('epoch')}"
    digest = zlib.crc32(f"{fingerprint} {progress}".encode()) if checkpoint else 0
    most, least = strategy.agree_on("the opening of a checkpoint", digest, -digest) or (0, 0)
    if most != -least:
        own = f"has {path} ({progress}, fingerprint {digest:08x})" if checkpoint else "has none"
        found = by_rank(dict(enumerate(strategy.peers().each(lambda: own))))
        raise RuntimeError(
            f"The ranks would start from different checkpoints. {found} Put the checkpoint on storage that all "
            "machines share, or copy the same one to each."
        )


# Lightning's own entries


def module_state(run: Run, strategy: Strategy) -> dict[str, Any]:
    if run.engine is not None and run.engine.wrapped:
        return gather_weights(run.engine)
    assert strategy.lightning_module is not None
    return with_masters(strategy.lightning_module, Strategy.lightning_module_state_dict(strategy))


def load_module_state(run: Run, strategy: Strategy, checkpoint: Mapping[str, Any], strict: bool) -> None:
    module, peers = strategy.lightning_module, getattr(strategy, "peers", Peers)
    assert module is not None
    with (
        loading(checkpoint, module, strict, partial(module_state, run, strategy), peers, strategy.root_device),
        checking_together(Peers()),  # torch would take an error in a copy for a wrong shape
        ReleasingCopies(),
    ):
        Strategy.load_model_state_dict(strategy, checkpoint, strict)
    if run.engine is not None and run.engine.wrapped:
        with run.engine.view.writing("the loading of weights"):
            load_weights(run.engine, checkpoint["state_dict"])


def optimizer_state(run: Run, optimizer: Optimizer) -> dict[str, Any]:
    assert run.step is not None
    return gather_optimizer_state(run.step.view, optimizer)


def load_optimizer_states(
    run: Run, optimizers: Sequence[Optimizer], checkpoint: Mapping[str, Any], strict: bool = True
) -> None:
    assert run.step is not None
    states = checkpoint["optimizer_states"]
    if not states:  # how `on_load_checkpoint` asks for fresh optimizers
        return
    if len(states) != len(optimizers):
        raise ValueError(
            f"The checkpoint holds {len(states)} optimizers, and this run has {len(optimizers)}. Configure the same "
            "ones, or load only the weights."
        )
    named = with_names(run.step.view, optimizers, checkpoint)
    strict = strict and getattr(run.step.engine.module, "strict_loading", True)
    with checking_together(getattr(run.strategy, "peers", Peers)()):
        for optimizer, (state, names) in zip(optimizers, named, strict=True):
            load_optimizer_state(run.step.view, optimizer, state, names, strict)


@checked_subclass
class SavesMasters(Strategy):
    """Makes one of Lightning's own strategies save and load the master weights, not the rounded ones."""

    precision_plugin: Any

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return module_state(self.precision_plugin.run, self)

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load_module_state(self.precision_plugin.run, self, checkpoint, strict)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_state(self.precision_plugin.run, optimizer)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        load_optimizer_states(self.precision_plugin.run, self.optimizers, checkpoint)


# Our entry


def as_stock_scaler(scaler: LossScaler, state: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: getattr(scaler, name) for name in ("growth_factor", "backoff_factor", "growth_interval")}
    return {"scale": state["scale"], "_growth_tracker": state["clean_steps"], **settings}


def save_section(run: Run, checkpoint: dict[str, Any]) -> None:
    section, step = section_to_write(checkpoint), run.step
    if step is None or run.strategy is None:
        return
    ranks = step.engine.ranks
    section["optimizer_parameters"] = [parameter_names(step.view, its) for its in run.strategy.optimizers]
    section["counts"] = run.counts()
    section["loss_scales"] = [] if step.scaler is None else step.scaler.state_dict()
    if step.scaler is not None and section["loss_scales"]:
        checkpoint[STOCK_SCALER] = as_stock_scaler(step.scaler, section["loss_scales"][0])
    if step.weighting.unit is not None:
        section["loss_weight_unit"] = float(step.weighting.unit)
    section["random_states"] = ranks.all_gather_object(collect_random_state(ranks.device))
    if run.position is not None:
        peers: Peers = run.strategy.peers()  # type: ignore[attr-defined]
        own = run.position.snapshot()
        if all(snapshots := peers.each(lambda: own)):
            section["position"] = {"counters": deepcopy(counters_of(checkpoint)), "marks": snapshots}


def load_section(run: Run, checkpoint: Mapping[str, Any]) -> None:
    section, step = section_to_read(checkpoint), run.step
    if not run.fitting or step is None:
        return
    if "counts" in section:
        run.set_counts(section["counts"])
    else:  # stock Lightning wrote it
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
        step.backward_count = progress.get("total", {}).get("processed", 0)
        step.step_count = checkpoint.get("global_step", 0)
    scales, stock = section.get("loss_scales"), checkpoint.get(STOCK_SCALER) or checkpoint.get(FSDP_SCALER)
    stock = stock or checkpoint.get("MixedPrecisionPlugin")  # that plugin's name before Lightning 2.1
    if not scales and stock:
        scales = [{"scale": stock["scale"], "clean_steps": stock["_growth_tracker"]}]
    if step.scaler is not None and scales:
        step.scaler.load_state_dict(scales)
    ranks = step.engine.ranks
    if "loss_weight_unit" in section:
        step.weighting.unit = torch.tensor(section["loss_weight_unit"], device=ranks.device)
    # At another world size no rank continues a saved rank's stream, so each keeps its own.
    if len(section.get("random_states", ())) == ranks.size:
        restore_random_state(section["random_states"][ranks.rank], ranks.device)
