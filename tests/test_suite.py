"""The suite's own tools: each must be able to fail a test."""

import ast
import os
import warnings
from itertools import product

import pytest
import torch

from tests.support import warned
from tests.support.oracle import FP32, Recipe, train
from tests.support.ranks import rank
from tests.support.scripts import ROOT
from tests.support.training import STRATEGIES, assert_matches, tolerance
from tests.support.variants import FAMILIES, cover

FAMILY_OF = {strategy: family for family, members in FAMILIES.items() for strategy in members}


@pytest.mark.parametrize(("precision", "factor"), [(None, 1 + 3 * FP32), ("stoke_amp", 1.02), ("stoke_bf16", 1.02)])
def test_a_wrong_bias_fails_where_one_norm_over_the_model_hides_it(precision, factor):
    reference, key = train(Recipe()), "features.bias"
    state = reference.end | {key: torch.lerp(reference.start[key], reference.end[key], factor)}
    assert reference.overall_error(state) < tolerance(precision)
    with pytest.raises(AssertionError, match=key):
        assert_matches(reference, [state], precision)


@pytest.mark.parametrize("precision", [None, "stoke_apex_o2"])
@pytest.mark.parametrize(
    ("key", "change"), [("hidden.0.bias", 1e-6), ("shift", 1e-6), ("norm.num_batches_tracked", 1)], ids=str
)
def test_a_change_of_a_frozen_weight_a_buffer_or_a_count_fails(key, change, precision):
    reference = train(Recipe(batchnorm=True))
    with pytest.raises(AssertionError, match=key):
        assert_matches(reference, [reference.end | {key: reference.end[key] + change}], precision)


def warn_on_the_last_rank():
    if rank() == 1:
        warnings.warn("from a rank", RuntimeWarning, stacklevel=1)
    return os.getpid()


def test_a_warning_on_a_rank_fails_the_test_unless_it_is_expected(ranks):
    with pytest.warns(RuntimeWarning, match="from a rank"):
        processes = ranks(2)(warn_on_the_last_rank)
    with pytest.raises(pytest.fail.Exception, match="RuntimeWarning: from a rank"), warned.none_unexpected():
        assert ranks(2)(warn_on_the_last_rank) == processes


def chosen_of(by, **values):
    variants = [dict(zip(values, row, strict=True)) for row in product(*values.values())]
    return [tuple(variants[index].values()) for index in cover(variants, by)]


def test_every_two_settings_meet_in_few_variants():
    rows = chosen_of("strategy", strategy=STRATEGIES, size=[1, 2, 3], recipe="abcd")
    assert [len({(row[a], row[b]) for row in rows}) for a, b in ((0, 1), (0, 2), (1, 2))] == [33, 44, 12]
    assert len(rows) <= 48


def test_every_case_meets_every_family_and_every_strategy_runs():
    rows = chosen_of("family", strategy=STRATEGIES, case="abcde")
    assert {(FAMILY_OF[strategy], case) for strategy, case in rows} == set(product(FAMILIES, "abcde"))
    assert {strategy for strategy, _ in rows} == set(STRATEGIES) and len(rows) == 20


@pytest.mark.parametrize("by", ["strategy", "family", "none"])
def test_the_choice_does_not_depend_on_where_objects_lie_in_memory(by):
    def choose(cases):
        return [(strategy, cases.index(case)) for strategy, case in chosen_of(by, strategy=STRATEGIES, case=cases)]

    cases = [object() for _ in range(20)]
    assert choose(cases) == choose(cases[::-1])
    assert {case for _, case in choose(cases)} == set(range(20))


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ("." * node.level + f"{node.module}.{alias.name}" for alias in node.names)


def test_code_is_shared_only_through_tests_support():
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py"))
        for name in imported_by(path)
        if name.startswith((".", "tests.")) and not name.startswith("tests.support.")
    ]
    assert not found
