"""From a config to a model, its data and a Trainer, by LightningCLI."""

import inspect
import re
import warnings
from functools import partial
from typing import Any

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import AcceleratorRegistry
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple, instantiate_class
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.optim import Optimizer

from stoke_lightning.cli.config import reading_configs
from stoke_lightning.cli.explaining import explain
from stoke_lightning.cli.mistakes import Mistake, involves_users_code


class Job(LightningCLI):
    """Parses at once, and builds on request, so that a command can change the config in between.

    It has no subcommands. With them, LightningCLI would load the whole of `ckpt_path` on every rank, and let the
    hyperparameters in it replace those of the config.
    """

    def __init__(self, call: str, arguments: list[str]) -> None:
        self.call = call
        settings = {"prog": f"stoke {call}", "exit_on_error": False, "allow_abbrev": False}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="jsonargparse|lightning.pytorch.cli", category=DeprecationWarning)
            super().__init__(save_config_callback=None, parser_kwargs=settings, args=arguments, run=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        self._call_keys = parser.add_method_arguments(Trainer, self.call, skip=set(self.subcommands()[self.call]))
        self.auto_configure_optimizers = False
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            with reading_configs():
                self.config = parser.parse_args(args)
        except ArgumentError as error:
            if involves_users_code(error):  # raised while the user's module was imported
                raise
            keys = [name[2:] for name in re.findall(r"--[\w.]+", parser.format_usage())]
            keys += [f"trainer.{name}" for name in inspect.signature(Trainer.__init__).parameters]
            raise Mistake(explain(str(error), dict.fromkeys([*keys, "model", "data", "trainer"]))) from None
        if self.config.get("lr_scheduler") and not self.config.get("optimizer"):
            raise Mistake(
                "lr_scheduler needs an optimizer in the config. Add one, or make both in configure_optimizers."
            )

    def instantiate_classes(self) -> None:
        """Left to `build`."""

    def build(self) -> None:
        """Makes `model` and `datamodule`, and the objects among the Trainer's arguments."""
        self._instantiate(self.config)
        self.model, self.datamodule = self.config_init["model"], self.config_init.get("data")
        if optimizer := self.config.get("optimizer"):
            if is_overridden("configure_optimizers", self.model):
                rank_zero_warn(f"The config's optimizer replaces {type(self.model).__name__}.configure_optimizers.")
            self.model.configure_optimizers = partial(
                _optimizers, self.model, optimizer, self.config.get("lr_scheduler")
            )

    def build_trainer_arguments(self) -> None:
        config = self.config.clone()
        config["model"] = config["data"] = None
        self._instantiate(config)

    def _instantiate(self, config: Namespace) -> None:
        try:
            self.config_init = self.parser.instantiate(config)
        except ValueError as error:
            if involves_users_code(error):
                raise
            raise Mistake(explain(str(error), ())) from None

    def trainer_arguments(self) -> dict[str, Any]:
        arguments = dict(vars(self.config_init["trainer"]))
        for key in ("callbacks", "plugins"):
            given = arguments[key]
            arguments[key] = list(given) if isinstance(given, list) else [] if given is None else [given]
        if isinstance(name := arguments["accelerator"], str) and name.lower() in ("auto", "gpu", *AcceleratorRegistry):
            arguments["accelerator"] = name.lower()
        return arguments

    def call_arguments(self) -> dict[str, Any]:
        given = {key: self.config_init[key] for key in self._call_keys}
        # Lightning's own strategies would leave None to torch, where an environment variable can turn it off.
        given["weights_only"] = given["weights_only"] is not False
        return {"model": self.model, "datamodule": self.datamodule, **given}


def _optimizers(model: LightningModule, optimizer: Namespace, scheduler: Namespace | None) -> Any:
    """LightningCLI would make them at once, before `configure_model` has made the parameters."""
    made = instantiate_class(model.parameters(), optimizer.as_dict())
    return LightningCLI.configure_optimizers(
        model, made, instantiate_class(made, scheduler.as_dict()) if scheduler else None
    )
