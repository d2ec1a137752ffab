"""StableHLO in, IREE bytecode out."""
