"""A simulated accelerator. Importing this makes it the process's `torch.accelerator`, as the device type "simulated".

Its values are real, and its rules are CUDA's. It shows faults of placement and order, and says nothing about speed.
"""

from tests.support.device import gpu_kernels, group, libraries, runtime  # noqa: F401
