"""Named rewrites from StableHLO to StableHLO."""
