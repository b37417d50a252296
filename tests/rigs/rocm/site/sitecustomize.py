"""JAX loads the ROCm plugin only if the driver lists GPUs in /sys, so each Python process under the rig is told so."""

from jax._src import hardware_utils

hardware_utils.num_available_amd_gpus = lambda stop_at=None: 8
