"""Builders for StableHLO. They know nothing of TensorFlow, and nothing of any target."""
