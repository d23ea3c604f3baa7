"""A pytest plugin that starts the fork server before pytest imports torch, so that the two imports run side by side."""

import multiprocessing.forkserver
import os

import pytest

os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8", PJRT_DEVICE="CPU")  # as in tests/conftest.py
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The models are tiny, so nearly all the time would go into optimising their machine code.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true --xla_cpu_enable_fast_math=false "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    # Importing torch-xla does not start its runtime, so forks are safe.
    multiprocessing.set_forkserver_preload(["tests.support.preloaded", "torch_xla", "stoke_lightning"])
    multiprocessing.forkserver.ensure_running()
