"""TensorFlow's ops, a file per family. Importing a family declares its ops."""

from opkiln.dialects.declare import OPS
from opkiln.dialects.ops import arithmetic, arrays, convolutions, images, onednn, pools, quantize, xla

__all__ = ["OPS", "arithmetic", "arrays", "convolutions", "images", "onednn", "pools", "quantize", "xla"]
