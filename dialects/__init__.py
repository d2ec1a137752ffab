"""What ops mean: StableHLO builders, TensorFlow's ops in terms of them, and the GraphDef reader."""
