"""The back ends for NVIDIA GPUs. None has run on one."""
