"""The memory that FSDP reuses on CPU ranks. Any that was handed out twice would mix two units' values."""

import pytest
import torch
from torch.utils.data import DataLoader

from stoke_lightning.engines.fsdp.memory import HostMemory
from tests.support.models.wide_blocks import WIDTH, Blocks
from tests.support.training import make_trainer


def test_a_gradients_memory_is_reused_only_once_no_view_of_it_is_left():
    memory = HostMemory()
    view = memory.gradient("unit", 32, torch.float32).fill_(1)[8:16]
    address = memory.gradient("unit", 32, torch.float32).fill_(2).data_ptr()
    assert view.tolist() == [1] * 8
    again = memory.gradient("unit", 32, torch.float32)
    assert (again.data_ptr(), again.tolist()) == (address, [2] * 32)
    assert memory.gradient("other unit", 32, torch.float32).data_ptr() != address


def test_a_freed_weights_memory_goes_to_one_other_weight():
    memory, nbytes = HostMemory(), 2**20
    first, second, third = (torch.UntypedStorage(0) for _ in range(3))
    memory.fill([first], [nbytes])
    memory.free([first])
    memory.fill([second, third], [nbytes, nbytes])
    assert [storage.nbytes() for storage in (first, second, third)] == [0, nbytes, nbytes]
    assert second.data_ptr() != third.data_ptr()


def keep_an_array_of_a_weight():
    model, arrays = Blocks(), []
    model.blocks[1][0].register_forward_hook(lambda layer, *_: arrays.append(layer.weight.detach().numpy()))
    with pytest.raises(RuntimeError, match="A NumPy array shares the memory of a gathered weight"):
        make_trainer("stoke_fsdp", max_epochs=1).fit(model, DataLoader(torch.ones(2, WIDTH)))
    return arrays[0].copy(), len(arrays)


def test_memory_that_numpy_shares_is_not_handed_to_another_weight(ranks):
    (first, calls), (second, _) = ranks(2)(keep_an_array_of_a_weight)
    assert calls == 1 and (first == second).all()
