"""Modules that are built on the meta device, or in files."""

import copy
import resource

import pytest
import torch
from torch import nn

from stoke_lightning.modules.meta import Blanks
from stoke_lightning.modules.staging import Staging, is_staged
from tests.support.oracle import snapshot
from tests.support.training import Model, assert_identical, make_trainer


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(300, 128), nn.Linear(128, 128), nn.BatchNorm1d(128), nn.GRU(128, 64))


def from_meta():
    with torch.device("meta"):
        module, blanks = layers(), Blanks()
    blanks.allocate(module)
    return module, blanks


def test_layers_initialise_themselves_as_their_constructors_do():
    module, blanks = from_meta()
    torch.manual_seed(0)
    blanks.initialise(module)
    assert_identical(snapshot(module), snapshot(layers()))


def test_what_was_loaded_stays():
    module, blanks = from_meta()
    module.load_state_dict({"1.bias": torch.ones(128)}, strict=False)
    blanks.initialise(module)
    assert module[1].bias.eq(1).all()
    assert 0 < module[1].weight.abs().max() <= 128**-0.5


def test_a_tensor_that_nothing_fills_is_named_and_not_trained_on():
    with torch.device("meta"):
        model = Model()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"\['net.shift'\] are on the meta device.*reset_parameters"):
            make_trainer("stoke_single").fit(model)


def test_building_in_files_gives_the_same_weights_also_through_copies_and_casts(tmp_path):
    root = nn.Module()
    with Staging(str(tmp_path)).building(root):
        root.layers = layers()
        twin = copy.deepcopy(root.layers[1])
        root.double()
    assert all(map(is_staged, (twin.weight, root.layers[0].weight, root.layers[3].weight_ih_l0)))
    assert_identical(snapshot(root.layers), snapshot(layers().double()))
    assert not list(tmp_path.iterdir())


def test_a_folder_without_room_is_named(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{tmp_path}.*staging_dir with room"):
            Staging(str(tmp_path)).empty(torch.empty(2**23, device="meta"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
