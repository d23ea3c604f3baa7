"""The largest distance from one plain PyTorch process, over all strategies and the recipes of the oracle tests."""

import sys
from pathlib import Path

import torch
from running import print_row

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.ranks import RankGroup
from tests.support.runs.matrix import PAIRS, RECIPES, reference_for
from tests.support.training import fit

PRECISIONS = (
    *("32-true", "64-true", "stoke_amp", "stoke_apex_o1", "stoke_apex_o2", "stoke_deepspeed", "stoke_bf16"),
    *("stoke_deepspeed_bf16", "stoke_apex_o3", "16-true", "bf16-true"),
)


def main():
    torch.set_num_threads(1)
    groups = {size: RankGroup(size) for size in (1, 2)}
    print_row("Precision", "Largest error", header=True)
    try:
        for precision in PRECISIONS:
            errors = []
            for strategy in (strategy for strategy, paired in PAIRS if paired == precision):
                group = groups[1 if strategy == "stoke_single" else 2]
                for recipe in RECIPES.values():
                    state = group(fit, strategy, precision, recipe)[0]
                    errors.append(reference_for(recipe, precision, group.size).overall_error(state))
            print_row(f"`{precision}`", f"{max(errors):.1e}")
    finally:
        for group in groups.values():
            group.close()


if __name__ == "__main__":
    main()
