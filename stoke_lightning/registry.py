"""From names to classes, and which strategy goes with which precision."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import entry_points
from typing import Any, TypeVar

from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import Strategy, StrategyRegistry

from stoke_lightning.precision.amp import StokeAMPPrecision, StokeBF16Precision
from stoke_lightning.precision.apex import StokeApexPrecision
from stoke_lightning.precision.base import StokePrecision
from stoke_lightning.precision.deepspeed import StokeDeepSpeedBF16Precision, StokeDeepSpeedPrecision
from stoke_lightning.precision.fp8 import StokeFP8Precision
from stoke_lightning.precision.true import TruePrecision
from stoke_lightning.strategies.base import StokeStrategy, holds_whole_module
from stoke_lightning.strategies.ddp import StokeDDPStrategy
from stoke_lightning.strategies.deepspeed import StokeDeepSpeedStrategy
from stoke_lightning.strategies.dp import StokeDPStrategy
from stoke_lightning.strategies.fairscale_fsdp import StokeFairScaleFSDPStrategy
from stoke_lightning.strategies.fsdp import StokeFSDPStrategy
from stoke_lightning.strategies.horovod import StokeHorovodStrategy
from stoke_lightning.strategies.oss import StokeOSSSDDPStrategy, StokeOSSStrategy
from stoke_lightning.strategies.pipe import StokePipeStrategy
from stoke_lightning.strategies.single import StokeSingleStrategy
from stoke_lightning.strategies.stock import names
from stoke_lightning.strategies.xla import StokeXLAStrategy
from stoke_lightning.trainer import hooks, internals
from stoke_lightning.trainer.checkpoints import around_saves, given_checkpoint_io, load_into_compiled_parts
from stoke_lightning.trainer.finetuning import saves_trainable_only
from stoke_lightning.utils.settings import suggest

T = TypeVar("T")

STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "stoke_single": StokeSingleStrategy,
    "stoke_ddp": StokeDDPStrategy,
    "stoke_oss": StokeOSSStrategy,
    "stoke_oss_sddp": StokeOSSSDDPStrategy,
    "stoke_fsdp": StokeFSDPStrategy,
    "stoke_fairscale_fsdp": StokeFairScaleFSDPStrategy,
    "stoke_horovod": StokeHorovodStrategy,
    "stoke_deepspeed": StokeDeepSpeedStrategy,
    **{f"stoke_deepspeed_zero{stage}": partial(StokeDeepSpeedStrategy, stage=stage) for stage in (1, 2, 3)},
    "stoke_dp": StokeDPStrategy,
    "stoke_pipe": StokePipeStrategy,
    "stoke_xla": StokeXLAStrategy,
}
# Other spellings of those with some settings. Tables and comparisons of all strategies leave them out.
ALIASES = {alias: partial(STRATEGIES[name], **settings) for alias, (name, settings) in names.ALIASES.items()}
PRECISIONS: dict[str, Callable[[], Precision]] = {
    "stoke_amp": StokeAMPPrecision,
    "stoke_bf16": StokeBF16Precision,
    "stoke_apex": StokeApexPrecision,
    **{f"stoke_apex_o{level}": partial(StokeApexPrecision, f"O{level}") for level in range(4)},
    "stoke_deepspeed": StokeDeepSpeedPrecision,
    "stoke_deepspeed_bf16": StokeDeepSpeedBF16Precision,
    "stoke_fp8": StokeFP8Precision,
}
# What Lightning's own strings mean under a Stoke strategy.
LIGHTNING_PRECISIONS: dict[str, Callable[[], Precision]] = {
    "32-true": StokePrecision,
    "64-true": partial(TruePrecision, "64-true"),
    "16-true": partial(TruePrecision, "16-true"),
    "bf16-true": partial(TruePrecision, "bf16-true"),
    "16-mixed": StokeAMPPrecision,
    "bf16-mixed": StokeBF16Precision,
}
# Every other pair of those names is allowed. A strategy's `refuses` adds what its settings rule out.
REFUSED_PAIRS = {
    (strategy, "64-true"): "DeepSpeed sends gradients in fp32 at most. Use strategy='stoke_oss_sddp' or 'stoke_fsdp'."
    for strategy in STRATEGIES
    if strategy.startswith("stoke_deepspeed")
}
REFUSED_PAIRS |= {
    ("stoke_xla", name): "TPUs have no fp16 arithmetic, and XLA's autocast has only bf16. Use precision='stoke_bf16'."
    for name in ("16-mixed", "16-true", *PRECISIONS)
    if name not in ("stoke_bf16", "stoke_apex_o0", "stoke_deepspeed_bf16")
}
REFUSED_PAIRS |= {
    ("stoke_xla", name): f"{reason}. Use precision='stoke_bf16', which keeps the weights in fp32."
    for name, reason in [
        ("stoke_deepspeed_bf16", "master weights are not available under XLA"),
        ("stoke_fp8", "torchao's float8 products do not run under XLA"),
        ("bf16-true", "XLA rounds at other places than torch, so bf16 weights drift from those of a plain loop"),
    ]
}
_ENTRY_POINT_GROUPS = {"strategy": "stoke_lightning.strategies", "precision": "stoke_lightning.precision"}


def register() -> None:
    makers: dict[str, Callable[..., Any]] = {**STRATEGIES, **ALIASES}
    for name, strategy in makers.items():
        description = (getattr(strategy, "func", strategy).__doc__ or "").split("\n")[0]
        StrategyRegistry.register(name, strategy, description=description, override=True)
    internals.extend_trainer(_resolve, check_pair, StokePrecision)
    hooks.install()
    around_saves()
    load_into_compiled_parts()


def _resolve(arguments: dict[str, Any]) -> None:
    """Turn our names among the Trainer's arguments into objects. Arguments without any are left as they are."""
    strategy = arguments["strategy"]
    if isinstance(strategy, str):
        name = strategy.strip().lower()
        if name in STRATEGIES or (name != "auto" and name not in StrategyRegistry):
            strategy = _create("strategy", strategy, STRATEGIES, Strategy) or strategy
        elif name.startswith("stoke_"):  # someone else's, in Lightning's registry
            strategy = StrategyRegistry.get(name)
        arguments["strategy"] = strategy
    if isinstance(strategy, StokeStrategy):
        arguments["devices"] = strategy.choose_devices(arguments["devices"])
        arguments["accelerator"] = strategy.choose_accelerator(arguments["accelerator"])

    flag, plugins = arguments["precision"], arguments["plugins"]
    plugins = [] if plugins is None else list(plugins) if isinstance(plugins, Iterable) else [plugins]
    if isinstance(arguments["plugins"], Iterable):
        arguments["plugins"] = plugins  # it may have been a generator
    given = next((plugin for plugin in plugins if isinstance(plugin, Precision)), None)
    if given is None and isinstance(strategy, Strategy):
        given = internals.given_precision(strategy)
    if flag is None and given is not None:
        return
    precision = _precision(flag, isinstance(strategy, StokeStrategy))
    if precision is not None:
        if given is not None:
            raise ValueError(
                f"Both precision={flag!r} and the plugin {type(given).__name__} were given, the latter in `plugins` or "
                "by a strategy object that another Trainer used. Pass one."
            )
        arguments.update(precision=None, plugins=[*plugins, precision])


def _precision(flag: Any, stoke_strategy: bool) -> Precision | None:
    if isinstance(flag, StokePrecision):
        return flag
    if isinstance(flag, str) and not internals.is_precision_flag(flag):
        found = _create("precision", flag, PRECISIONS, Precision)
        if found is not None:
            return found
    if not stoke_strategy:
        return None
    spelling = flag.strip().lower() if isinstance(flag, str) else flag
    name = "32-true" if flag is None else internals.standard_precision(spelling)
    if name not in LIGHTNING_PRECISIONS:
        known = [*PRECISIONS, *LIGHTNING_PRECISIONS]
        raise ValueError(
            f"precision={flag!r} is not available under a Stoke strategy.{suggest(str(flag), known)} "
            f"The choices are: {', '.join(known)}."
        )
    return LIGHTNING_PRECISIONS[name]()


def _create(kind: str, given: str, own: Mapping[str, Callable[[], T]], base: type[T]) -> T | None:
    """The object for a name of ours or of an entry point. None if it is Lightning's business."""
    name = given.strip().lower()
    # LightningCLI hands over `--trainer.strategy=stoke_lightning.StokeDDPStrategy` as a string.
    by_class = {cls.__name__.lower(): cls for cls in own.values() if isinstance(cls, type)}
    if factory := own.get(name, by_class.get(name.removeprefix("stoke_lightning."))):
        return factory()
    points = entry_points(group=_ENTRY_POINT_GROUPS[kind])
    matches = [point for point in points if point.name.lower() == name]
    if len({point.value for point in matches}) > 1:
        raise ValueError(f"Several packages provide {kind}={given!r}: {[p.value for p in matches]}. Pass the class.")
    if matches:
        source = f"{kind}={given!r} comes from the entry point {matches[0].value!r}"
        try:
            factory = matches[0].load()
        except Exception as error:
            raise ImportError(f"{source}, which failed to load: {error}") from error
        if not isinstance(created := internals.adopted(factory()), base):
            raise TypeError(f"{source}, which gave a {type(created).__name__} and not a {base.__name__}.")
        return created
    if kind == "strategy" and name in names.WITHOUT_MEANING:
        raise ValueError(f"strategy={given!r} has no meaning here: {names.WITHOUT_MEANING[name]}.")
    if name.startswith("stoke"):
        known = [*own, *sorted(point.name for point in points)]
        other_kind, others = ("precision", PRECISIONS) if kind == "strategy" else ("strategy", STRATEGIES)
        close = suggest(name, [*known, *ALIASES] if kind == "strategy" else known)
        hint = f" That is a {other_kind}: pass {other_kind}={given!r}." if name in others else close
        raise ValueError(f"{kind}={given!r} is not known.{hint} The names are: {', '.join(known)}.")
    return None


def check_pair(strategy: Strategy) -> None:
    precision = strategy.precision_plugin
    if not isinstance(strategy, StokeStrategy):
        if isinstance(precision, StokePrecision) and not holds_whole_module(strategy):
            raise ValueError(
                f"precision={precision.name!r} cannot run under {type(strategy).__name__}, which casts and steps in "
                f"its own way. Use 'ddp', a single device, or one of: {', '.join(STRATEGIES)}."
            )
        if saves_trainable_only(given_checkpoint_io(strategy)):
            raise ValueError(
                f"trainable_only=True cannot run under {type(strategy).__name__}, which would save every weight. "
                f"Use one of: {', '.join(STRATEGIES)}."
            )
        return
    strategy.check_devices()
    if not isinstance(precision, StokePrecision):
        nearest = precision.precision if precision.precision in LIGHTNING_PRECISIONS else "stoke_bf16"
        raise ValueError(
            f"strategy={strategy.strategy_name!r} cannot run with the plugin {type(precision).__name__}, which does "
            f"not know how gradients are sharded. Pass precision={nearest!r}."
        )
    if reason := REFUSED_PAIRS.get((strategy.strategy_name, precision.name)) or strategy.refuses(precision):
        raise ValueError(f"strategy={strategy.strategy_name!r} cannot run with precision={precision.name!r}: {reason}")
