"""Ranks that a real `mpirun` starts, which Lightning finds through mpi4py."""

import os
import sys

import pytest
import torch

from tests.support import scripts
from tests.support.cluster.daemons import CONDA
from tests.support.oracle import Recipe, train
from tests.support.runs.launch import SCRIPT
from tests.support.training import assert_matches


@pytest.mark.parametrize("strategy", ["stoke_ddp", "stoke_fsdp"])
def test_two_ranks_match_one_process(strategy, tmp_path):
    variables = {
        "PYTHONPATH": os.pathsep.join([*scripts.PATHS, os.path.join(sys.prefix, "mpi")]),
        "MPI4PY_LIBMPI": str(CONDA / "lib/libmpi.so.40"),
        "LD_LIBRARY_PATH": str(CONDA / "lib"),
    }
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,sm", "-np", 2]
    words = [sys.executable, SCRIPT, tmp_path, strategy, "32-true", "{}"]
    scripts.run(CONDA / "bin/mpirun", *options, "--mca", "pml", "ob1", *words, env=variables)
    assert torch.load(tmp_path / "cluster.pt") == "MPIEnvironment"
    assert_matches(train(Recipe()), [torch.load(tmp_path / "weights.pt")])
