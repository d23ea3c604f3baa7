"""The buffers that FSDP reuses on CPU ranks. One that was handed out twice would mix two units' values."""

import pytest
import torch
from torch.utils.data import DataLoader

from stoke_lightning.engines.fsdp.on_cpu import Buffers
from tests.support.models.wide_blocks import WIDTH, Blocks
from tests.support.training import make_trainer


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left():
    buffers = Buffers()
    view = buffers.take((4, 8), torch.float32).fill_(1)[2]
    address = view.untyped_storage().data_ptr()
    other = buffers.take((32,), torch.float32).fill_(2)
    assert view.tolist() == [1] * 8
    del view
    smaller = buffers.take((3, 5), torch.float16)
    assert (smaller.data_ptr(), smaller.shape, smaller.dtype) == (address, (3, 5), torch.float16)
    assert other.data_ptr() != address


def test_buffers_that_are_too_small_or_kept_by_the_user_do_not_pile_up():
    buffers = Buffers()
    for numel in range(1, 9):
        buffers.take((numel,), torch.float32)
    assert [storage.nbytes() for storage in buffers.held] == [32]
    kept = [buffers.take((8,), torch.float32).fill_(number) for number in range(8)]
    assert [tensor.unique().item() for tensor in kept] == list(range(8))
    assert len(buffers.held) == 3


def keep_an_array_of_a_weight():
    model, arrays = Blocks(), []
    model.blocks[1][0].register_forward_hook(lambda layer, *_: arrays.append(layer.weight.detach().numpy()))
    with pytest.raises(RuntimeError, match="A NumPy array shares the memory of a gathered weight"):
        make_trainer("stoke_fsdp", max_epochs=1).fit(model, DataLoader(torch.ones(2, WIDTH)))
    return arrays[0].copy(), len(arrays)


def test_memory_that_numpy_shares_is_not_handed_to_another_weight(ranks):
    (first, calls), (second, _) = ranks(2)(keep_an_array_of_a_weight)
    assert calls == 1 and (first == second).all()
