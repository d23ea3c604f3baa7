"""Which units a backward pass goes through."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoke_lightning.engines.units.unit import Call, Unit
from stoke_lightning.modules.graphs import nodes_of


def leads_through(loss: Tensor, units: Sequence[Unit]) -> bool:
    """Whether a backward pass from the loss needs one of these units."""
    return any(getattr(node, "unit", None) in units for node in nodes_of(loss))  # a unit's own two nodes have one


def gather_where_bypassed(loss: Tensor, calls: Sequence[Call]) -> None:
    """As backward starts. A loss may depend on a block's insides and not on its result, as a perceptual loss does."""
    bypassed = [call for call in calls if not ((node := call.result()) and torch._C._will_engine_execute_node(node))]
    for node in nodes_of(loss) if bypassed else ():
        for call in bypassed:
            if call.first < node._sequence_nr() < call.last:
                node.register_prehook(lambda _, call=call: call.unit.enter_backward(call.weights))
