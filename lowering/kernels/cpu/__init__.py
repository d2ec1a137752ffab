"""The kernels for CPUs, and how each is chosen."""
