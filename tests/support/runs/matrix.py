"""Every strategy with every precision, the recipes that they train, and the reference for each."""

from itertools import product

import torch

from stoke_lightning import registry
from stoke_lightning.registry import LIGHTNING_PRECISIONS, REFUSED_PAIRS
from tests.support.oracle import Recipe, train
from tests.support.training import STRATEGIES

# tests/finetune has `stoke_fp8`, which needs torchao and a reference of its own.
PRECISIONS = [name for name in registry.PRECISIONS if name != "stoke_fp8"]
ALL_PRECISIONS = [None, *PRECISIONS, *LIGHTNING_PRECISIONS]
PAIRS = [pair for pair in product(STRATEGIES, ALL_PRECISIONS) if pair not in REFUSED_PAIRS]


# With no masters, the reference is a plain loop in that type.
WEIGHT_TYPES = {
    "stoke_apex_o3": torch.float16,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
    "64-true": torch.float64,
}
# Adam and an active clip both hide a wrong gradient scale, so one recipe has neither. 7 batches leave a short window.
RECIPES = {
    "sgd": Recipe(),
    "sgd-accumulate-clip": Recipe(batches=7, accumulate=2, clip=0.5),
    "adamw-one-cycle": Recipe("AdamW", batches=8, accumulate=2, one_cycle=True),
    "adamw-clip": Recipe("AdamW", clip=0.5),
}


def reference_for(recipe, precision, size):
    dtype = WEIGHT_TYPES.get(precision, torch.float32)
    return train(recipe, dtype, parts=size if dtype.itemsize == 2 else 1)
