"""Telling a `ModuleDict` of layers from one of alternatives. Both may have any keys, so only the code shows which."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn

from stoke_lightning.lightnings.names import LIGHTNING_ROOTS

_CHOICES = (ast.Break, ast.Continue, ast.Return, ast.IfExp, ast.BoolOp)


def is_chain(owner: nn.Module, name: str) -> bool:
    """Whether a method of `owner` passes a value through every member of its dict `name`, whatever the batch.

    That is `for layer in self.layers.values(): x = layer(x)`, with no condition around the loop or the call.
    """
    members = {f"self.{name}.values()", f"self.{name}.items()"}
    for loop in (loop for body in _methods(type(owner)) for loop in _always_run(body) if isinstance(loop, ast.For)):
        if ast.unparse(loop.iter) in {*members, *(f"enumerate({its})" for its in members)} and _passes_on(loop):
            return True
    return False


def _passes_on(loop: ast.For) -> bool:
    if any(isinstance(node, _CHOICES) for node in ast.walk(loop)):
        return False
    member = loop.target
    while isinstance(member, ast.Tuple):
        member = member.elts[-1]
    for statement in (statement for statement in _always_run(loop.body) if isinstance(statement, ast.Assign)):
        read = _names(statement.value, ast.Load)
        if _names(member, ast.Store) <= read and _names(statement.targets[0], ast.Store) & read:
            return True
    return False


def _names(node: ast.AST, use: type) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, use)}


def _always_run(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield from _always_run(statement.body) if isinstance(statement, ast.With) else [statement]


def _methods(kind: type) -> Iterator[list[ast.stmt]]:
    """The bodies of the user's methods, where Python has their source."""
    for _, method in inspect.getmembers(kind, inspect.isfunction):
        if str(method.__module__).partition(".")[0] not in ("torch", *LIGHTNING_ROOTS):
            try:
                definition: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
            except (OSError, SyntaxError):
                continue
            yield getattr(definition, "body", [])
