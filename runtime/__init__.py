"""Loads compiled modules and calls them on NumPy arrays. Needs no compiler."""
