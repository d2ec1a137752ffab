"""What each op computes, in NumPy alone. The functions take the keywords of `raw_ops`, and valid input only.

They are written to be plainly right, and share no code with the compiler.
"""

from opkiln.conformance.reference.basic import (
    Add,
    AddV2,
    BiasAdd,
    Identity,
    MatMul,
    Mean,
    MirrorPad,
    Pad,
    Relu,
)
from opkiln.conformance.reference.images import (
    Conv2D,
    Conv2DBackpropFilter,
    FusedPadConv2D,
    FusedResizeAndPadConv2D,
    MaxPool,
)
from opkiln.conformance.reference.onednn import (
    QuantizedConv2DAndReluAndRequantize,
    QuantizedConv2DAndRequantize,
    QuantizedConv2DWithBiasAndReluAndRequantize,
    QuantizedConv2DWithBiasAndRequantize,
    QuantizedConv2DWithBiasSignedSumAndReluAndRequantize,
    QuantizedConv2DWithBiasSumAndReluAndRequantize,
    QuantizedMatMulWithBiasAndDequantize,
    QuantizedMatMulWithBiasAndReluAndRequantize,
    QuantizedMatMulWithBiasAndRequantize,
)
from opkiln.conformance.reference.quantize import Dequantize, QuantizedMaxPool, QuantizeV2
from opkiln.conformance.reference.xla import XlaConv, XlaSplitND

__all__ = [
    "Add",
    "AddV2",
    "BiasAdd",
    "Conv2D",
    "Conv2DBackpropFilter",
    "Dequantize",
    "FusedPadConv2D",
    "FusedResizeAndPadConv2D",
    "Identity",
    "MatMul",
    "MaxPool",
    "Mean",
    "MirrorPad",
    "Pad",
    "QuantizeV2",
    "QuantizedConv2DAndReluAndRequantize",
    "QuantizedConv2DAndRequantize",
    "QuantizedConv2DWithBiasAndReluAndRequantize",
    "QuantizedConv2DWithBiasAndRequantize",
    "QuantizedConv2DWithBiasSignedSumAndReluAndRequantize",
    "QuantizedConv2DWithBiasSumAndReluAndRequantize",
    "QuantizedMatMulWithBiasAndDequantize",
    "QuantizedMatMulWithBiasAndReluAndRequantize",
    "QuantizedMatMulWithBiasAndRequantize",
    "QuantizedMaxPool",
    "Relu",
    "XlaConv",
    "XlaSplitND",
]
