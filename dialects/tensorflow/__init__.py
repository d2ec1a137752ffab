"""TensorFlow's ops, declared and emitted with the builders of `stablehlo/`."""
