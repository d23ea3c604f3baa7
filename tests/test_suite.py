"""The suite's own tools: each must be able to fail a test."""

import ast
from itertools import product

import pytest

from tests.support.scripts import ROOT
from tests.support.training import STRATEGIES
from tests.support.variants import FAMILIES, cover

FAMILY_OF = {strategy: family for family, members in FAMILIES.items() for strategy in members}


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
