"""What a Trainer knows of its engine and step, and the parts of a checkpoint that come from them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.pytorch.strategies import Strategy
from torch.optim import Optimizer

from stoke_lightning.checkpoint.optimizer import gather_optimizer_state, load_optimizer_state, parameter_names
from stoke_lightning.checkpoint.random_state import collect_random_state, restore_random_state
from stoke_lightning.checkpoint.section import STOCK_SCALER, section_to_read, section_to_write
from stoke_lightning.checkpoint.storage.mapped import ReleasingCopies
from stoke_lightning.checkpoint.weights import gather_weights, load_weights
from stoke_lightning.engines.base import Engine
from stoke_lightning.optim.scaler import LossScaler
from stoke_lightning.optim.step import OptimizerStep, StepOptions
from stoke_lightning.utils.overrides import overriding


def as_stock_scaler(scaler: LossScaler, state: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: getattr(scaler, name) for name in ("growth_factor", "backoff_factor", "growth_interval")}
    return {"scale": state["scale"], "_growth_tracker": state["clean_steps"], **settings}


class Run:
    def __init__(self) -> None:
        # The engine of the latest fit, validate, test or predict call.
        self.engine: Engine | None = None
        self.fitting = False
        # The step of the latest fit. It outlives the fit, as the optimizers do, and may be saved after it.
        self.step: OptimizerStep | None = None
        self._strategy: Strategy | None = None
        # A Stoke strategy adds where the loops and loaders are.
        self.save_position: Callable[[dict[str, Any]], None] | None = None

    @property
    def _optimizers(self) -> list[Optimizer]:
        assert self._strategy is not None
        return self._strategy.optimizers

    def begin_training(
        self, strategy: Strategy, scaler: LossScaler | None, options: StepOptions, continues: bool
    ) -> OptimizerStep:
        assert self.engine is not None
        counts = self.counts() if continues and self.step is not None else None
        self.step = OptimizerStep(self.engine, strategy.optimizers, scaler, options)
        self._strategy = strategy
        if counts is not None:  # a second fit goes on counting, as `Trainer.global_step` does
            self.set_counts(counts)
        return self.step

    def counts(self) -> dict[str, int]:
        assert self.step is not None
        skipped = int(self.step.skip_count)
        return {
            "backward_steps": self.step.backward_count,
            "optimizer_steps": self.step.step_count - skipped,
            "skipped_steps": skipped,
        }

    def set_counts(self, counts: Mapping[str, int]) -> None:
        assert self.step is not None
        self.step.backward_count = counts["backward_steps"]
        self.step.step_count = counts["optimizer_steps"] + counts["skipped_steps"]
        self.step.skip_count = torch.tensor(counts["skipped_steps"])

    # Lightning's own entries

    def module_state(self, strategy: Strategy) -> dict[str, Any]:
        if self.engine is not None and self.engine.wrapped:
            return gather_weights(self.engine)
        return Strategy.lightning_module_state_dict(strategy)

    def load_module_state(self, strategy: Strategy, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with ReleasingCopies():
            Strategy.load_model_state_dict(strategy, checkpoint, strict)
        if self.engine is not None and self.engine.wrapped:
            with self.engine.view.writing("the loading of weights"):
                load_weights(self.engine, checkpoint["state_dict"])

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self.step is not None
        return gather_optimizer_state(self.step.view, optimizer)

    def load_optimizer_states(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.step is not None
        states = checkpoint["optimizer_states"]
        if not states:  # how `on_load_checkpoint` asks for fresh optimizers
            return
        if len(states) != len(self._optimizers):
            raise ValueError(
                f"The checkpoint holds {len(states)} optimizers, and this run has {len(self._optimizers)}. Configure "
                "the same ones, or load only the weights."
            )
        names = section_to_read(checkpoint).get("optimizer_parameters") or [None] * len(states)
        strict = strict and getattr(self.step.engine.module, "strict_loading", True)
        for optimizer, state, its_names in zip(self._optimizers, states, names, strict=True):
            load_optimizer_state(self.step.view, optimizer, state, its_names, strict)

    def checkpointing_for(self, strategy: Strategy) -> AbstractContextManager[None]:
        """Make one of Lightning's own strategies save and load the masters, not the rounded weights."""
        return overriding(
            strategy,
            lightning_module_state_dict=partial(self.module_state, strategy),
            load_model_state_dict=partial(self.load_module_state, strategy),
            optimizer_state=self.optimizer_state,
            load_optimizer_state_dict=self.load_optimizer_states,
        )

    # Our entry

    def save_section(self, checkpoint: dict[str, Any]) -> None:
        section = section_to_write(checkpoint)
        if self.step is None:
            return
        ranks = self.step.engine.ranks
        section["optimizer_parameters"] = [parameter_names(self.step.view, o) for o in self._optimizers]
        section["counts"] = self.counts()
        section["loss_scales"] = [] if self.step.scaler is None else self.step.scaler.state_dict()
        if self.step.scaler is not None and section["loss_scales"]:
            checkpoint[STOCK_SCALER] = as_stock_scaler(self.step.scaler, section["loss_scales"][0])
        if self.step.weighting.unit is not None:
            section["loss_weight_unit"] = float(self.step.weighting.unit)
        section["random_states"] = ranks.all_gather_object(collect_random_state(ranks.device))
        if self.save_position is not None:
            self.save_position(checkpoint)

    def load_section(self, checkpoint: Mapping[str, Any]) -> None:
        section = section_to_read(checkpoint)
        if not self.fitting or self.step is None:
            return
        if "counts" in section:
            self.set_counts(section["counts"])
        else:  # stock Lightning wrote it
            progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
            self.step.backward_count = progress.get("total", {}).get("processed", 0)
            self.step.step_count = checkpoint.get("global_step", 0)
        scales, stock = section.get("loss_scales"), checkpoint.get(STOCK_SCALER)
        stock = stock or checkpoint.get("MixedPrecisionPlugin")  # that plugin's name before Lightning 2.1
        if not scales and stock:
            scales = [{"scale": stock["scale"], "clean_steps": stock["_growth_tracker"]}]
        if self.step.scaler is not None and scales:
            self.step.scaler.load_state_dict(scales)
        ranks = self.step.engine.ranks
        if "loss_weight_unit" in section:
            self.step.weighting.unit = torch.tensor(section["loss_weight_unit"], device=ranks.device)
        # At another world size no rank continues a saved rank's stream, so each keeps its own.
        if len(section.get("random_states", ())) == ranks.size:
            restore_random_state(section["random_states"][ranks.rank], ranks.device)
