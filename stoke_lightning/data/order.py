"""Describing an epoch's sample order by a short recipe, and splitting its remainder among any number of ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from stoke_lightning.checkpoint.random_state import generator_state, set_generator_state
from stoke_lightning.data.bucketed import BucketedDistributedSampler
from stoke_lightning.data.samplers import PlainShare


def sampler_of(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)


def batch_size_of(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def has_shared_order(loader: DataLoader[Any], world_size: int) -> bool:
    """Whether the ranks draw round-robin from one reproducible order, which has each sample once."""
    if loader.batch_sampler is not None and type(loader.batch_sampler) is not BatchSampler:
        return False
    sampler = sampler_of(loader)
    if type(sampler) in (DistributedSampler, PlainShare, BucketedDistributedSampler):
        return sampler.num_replicas == world_size
    if type(sampler) is RandomSampler and (sampler.replacement or len(sampler) != len(sampler.data_source)):
        return False
    return type(sampler) in (RandomSampler, SequentialSampler) and world_size == 1


def sample_count(sampler: Any) -> int:
    return len(sampler.dataset if isinstance(sampler, DistributedSampler) else sampler)  # type: ignore[arg-type]


def describe(sampler: Any) -> dict[str, Any]:
    """The recipe that reproduces the sampler's order. Call it just before the sampler gives its first index."""
    recipe: dict[str, Any] = {"samples": sample_count(sampler)}
    if isinstance(sampler, BucketedDistributedSampler):
        size = sampler.batch_size * sampler.num_replicas
        recipe |= {"seed": sampler.seed + sampler.epoch, "global_batch": size, "buckets": sampler.fingerprint}
    elif isinstance(sampler, DistributedSampler) and sampler.shuffle:
        recipe["seed"] = int(sampler.seed + sampler.epoch)
    elif isinstance(sampler, RandomSampler):
        source = "global" if sampler.generator is None else "generator"
        recipe[source] = generator_state(sampler.generator or torch.default_generator)
    return recipe


def can_follow(sampler: Any, recipe: Mapping[str, Any]) -> bool:
    """Whether the recipe was made for the same number of samples, and the same buckets if any."""
    buckets = sampler.fingerprint if isinstance(sampler, BucketedDistributedSampler) else None
    return bool(recipe["samples"] == sample_count(sampler) and recipe.get("buckets") == buckets)


def _order(recipe: Mapping[str, Any]) -> np.ndarray:
    generator = torch.Generator()
    if "seed" in recipe:
        generator.manual_seed(recipe["seed"])
    elif "generator" in recipe:
        set_generator_state(generator, recipe["generator"])
    elif "global" in recipe:  # `RandomSampler` seeds its own generator from the global one
        set_generator_state(generator, recipe["global"])
        generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_(generator=generator)))
    else:
        return np.arange(recipe["samples"])
    return torch.randperm(recipe["samples"], generator=generator).numpy()


def the_rest(loader: DataLoader[Any], recipe: Mapping[str, Any], taken: int) -> Any:
    """What this rank's sampler, or batch sampler, would give of the order after its first `taken` samples."""
    sampler = sampler_of(loader)
    if isinstance(sampler, BucketedDistributedSampler):
        own = sampler.share(sampler.order(recipe["seed"], recipe["global_batch"])[taken:])
    else:
        own = _share(sampler, _order(recipe), taken)
    batches: Any = loader.batch_sampler
    return own if batches is None else BatchSampler(own, batches.batch_size, batches.drop_last)


def _share(sampler: Any, order: np.ndarray, taken: int) -> list[int]:
    rank, ranks = (sampler.rank, sampler.num_replicas) if isinstance(sampler, DistributedSampler) else (0, 1)
    left = max(len(order) - taken, 0)
    each = left // ranks if getattr(sampler, "drop_last", False) else -(-left // ranks)
    # As in any epoch, the first samples pad a remainder that does not divide by the ranks.
    return order.take(np.arange(taken + rank, taken + each * ranks, ranks), mode="wrap").tolist()
