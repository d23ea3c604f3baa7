"""Which variants of a test run without `--all-variants`.

Only tests with a `strategy` parameter are thinned out. Of each such test:

- every value of every parameter runs, so every strategy runs every test;
- every two values of two other parameters run together, if any variant has both;
- every value of another parameter runs under every family of strategies that a variant pairs it with.

`@pytest.mark.pairwise("strategy")` pairs each value with every strategy, and `pairwise("none")` drops the third rule.
A variant with the mark `always` always runs.
"""

import dataclasses
import zlib
from collections import Counter, defaultdict
from itertools import combinations

# By what a rank holds only a shard of. Any other strategy is a family of its own.
FAMILIES = {
    "nothing": ("auto", "ddp", "stoke_single", "stoke_ddp", "stoke_horovod", "stoke_deepspeed"),
    "optimizer state": ("stoke_oss", "stoke_deepspeed_zero1"),
    "gradients": ("stoke_oss_sddp", "stoke_deepspeed_zero2"),
    "weights": ("stoke_fsdp", "stoke_fairscale_fsdp", "stoke_deepspeed_zero3"),
}
_FAMILY_OF = {strategy: family for family, members in FAMILIES.items() for strategy in members}
_STANDS_FOR = {"strategy": lambda name: name, "family": lambda name: _FAMILY_OF.get(name, name), "none": lambda _: None}


def cover(variants, by="family", always=(), salt=""):
    """The indices of few variants that keep the rules above. Each variant is a dict of parameters.

    The choice depends only on the arguments, so xdist's workers agree. `salt` makes tests with the same parameters
    choose differently, so that a pair which one test leaves out is likely to run in another.
    """
    needs = [_needs(variant, by) for variant in variants]
    strategies = [_key(variant["strategy"]) for variant in variants]
    order = sorted(range(len(variants)), key=lambda index: zlib.crc32(f"{salt} {index}".encode()))
    chosen = list(always)
    missing = set().union(*needs).difference(*(needs[index] for index in chosen))
    runs = Counter(strategies[index] for index in chosen)
    while missing:
        best = max(order, key=lambda index: (len(needs[index] & missing), -runs[strategies[index]]))
        chosen.append(best)
        missing -= needs[best]
        runs[strategies[best]] += 1
    return sorted(chosen)


def _needs(variant, by):
    values = [(name, _key(value)) for name, value in variant.items()]
    paired = [(name, _STANDS_FOR[by](key) if name == "strategy" else key) for name, key in values]
    return {*values, *combinations(paired, 2)}


def _key(value):
    if isinstance(value, str):
        return value
    is_data = isinstance(value, (int, float, tuple, list, dict)) or dataclasses.is_dataclass(type(value))
    return repr(value) if is_data else id(value)


def left_out(items):
    """Those of pytest's items that the rules do not need."""
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and "strategy" in item.callspec.params:
            tests[item.path, item.originalname].append(item)
    spare = set()
    for (_, name), group in tests.items():
        mark = group[0].get_closest_marker("pairwise")
        always = [index for index, item in enumerate(group) if item.get_closest_marker("always")]
        chosen = cover([item.callspec.params for item in group], mark.args[0] if mark else "family", always, name)
        spare |= set(group) - {group[index] for index in chosen}
    return spare
