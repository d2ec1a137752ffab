"""Kernels for GPUs, each written once for CUDA and Vulkan."""
