"""Checks compiled ops against NumPy references."""
