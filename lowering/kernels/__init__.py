"""Generators of vector kernels for the CPU. docs/architecture.md says how the pieces fit."""
