# Written by scripts/generate.py.
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

class _Activations(NamedTuple):
    activations: Any
    min_activations: Any
    max_activations: Any

class _BatchNorm(NamedTuple):
    y: Any
    batch_mean: Any
    batch_variance: Any
    reserve_space_1: Any
    reserve_space_2: Any

class _BatchNormGradients(NamedTuple):
    x_backprop: Any
    scale_backprop: Any
    offset_backprop: Any
    reserve_space_3: Any
    reserve_space_4: Any

class _BatchNormGradientsV3(NamedTuple):
    x_backprop: Any
    scale_backprop: Any
    offset_backprop: Any
    reserve_space_4: Any
    reserve_space_5: Any

class _BatchNormV3(NamedTuple):
    y: Any
    batch_mean: Any
    batch_variance: Any
    reserve_space_1: Any
    reserve_space_2: Any
    reserve_space_3: Any

class _Biased(NamedTuple):
    output: Any
    min_out: Any
    max_out: Any

class _Combined(NamedTuple):
    z: Any
    min_z: Any
    max_z: Any

class _CrossEntropy(NamedTuple):
    loss: Any
    backprop: Any

class _Maxima(NamedTuple):
    output: Any
    argmax: Any

class _OutputRange(NamedTuple):
    output_min: Any
    output_max: Any

class _Quantized(NamedTuple):
    output: Any
    min_output: Any
    max_output: Any

class _QuantizedProduct(NamedTuple):
    out: Any
    min_out: Any
    max_out: Any

class _Requantized(NamedTuple):
    output: Any
    output_min: Any
    output_max: Any

class _Resized(NamedTuple):
    resized_images: Any
    out_min: Any
    out_max: Any

def Abs(*, x: Any, name: str | None = None) -> Any:
    """The magnitude of x."""

def Add(*, x: Any, y: Any, name: str | None = None) -> Any:
    """AddV2, as TensorFlow 1 names it."""

def AddN(*, inputs: Any, name: str | None = None) -> Any:
    """The sum of tensors of one shape."""

def AddV2(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x + y, broadcast as in NumPy."""

def All(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """Whether all values over some axes are true."""

def Any(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """Whether any value over some axes is true."""

def ArgMax(*, input: Any, dimension: Any, output_type: Any = "int64", name: str | None = None) -> Any:
    """The first index of the largest value along an axis. NaNs are passed over."""

def ArgMin(*, input: Any, dimension: Any, output_type: Any = "int64", name: str | None = None) -> Any:
    """The first index of the smallest value along an axis. NaNs are passed over."""

def AvgPool(
    *,
    value: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """The mean under each window. Padding does not count."""

def AvgPool3D(
    *,
    input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> Any:
    """AvgPool on volumes."""

def AvgPool3DGrad(
    *,
    orig_input_shape: Any,
    grad: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> Any:
    """The gradient of AvgPool3D."""

def AvgPoolGrad(
    *,
    orig_input_shape: Any,
    grad: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """The gradient of AvgPool."""

def BatchMatMul(
    *,
    x: Any,
    y: Any,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> Any:
    """MatMul on the last two axes. The others must be equal."""

def BatchMatMulV2(
    *,
    x: Any,
    y: Any,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> Any:
    """MatMul on the last two axes. The others broadcast."""

def BatchMatMulV3(
    *,
    x: Any,
    y: Any,
    Tout: Any,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> Any:
    """BatchMatMulV2, which can also sum products of bytes in int32."""

def BatchNormWithGlobalNormalization(
    *,
    t: Any,
    m: Any,
    v: Any,
    beta: Any,
    gamma: Any,
    variance_epsilon: float,
    scale_after_normalization: bool,
    name: str | None = None,
) -> Any:
    """Batch normalization of NHWC images by a given mean and variance, as the earliest graphs have it."""

def BatchToSpace(*, input: Any, crops: Any, block_size: int, name: str | None = None) -> Any:
    """BatchToSpaceND with square blocks, on NHWC images."""

def BatchToSpaceND(*, input: Any, block_shape: Any, crops: Any, name: str | None = None) -> Any:
    """Undo SpaceToBatchND, and crop."""

def BiasAdd(*, value: Any, bias: Any, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None) -> Any:
    """Add a value to each channel."""

def BiasAddGrad(*, out_backprop: Any, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None) -> Any:
    """The sum of each channel."""

def BiasAddV1(*, value: Any, bias: Any, name: str | None = None) -> Any:
    """BiasAdd, from before it had a data format."""

def BroadcastTo(*, input: Any, shape: Any, name: str | None = None) -> Any:
    """Repeat the input along new axes and those of size 1."""

def Cast(*, x: Any, DstT: Any, Truncate: bool = False, name: str | None = None) -> Any:
    """x as another dtype. A float becomes an integer by rounding toward zero."""

def Ceil(*, x: Any, name: str | None = None) -> Any:
    """x, rounded up."""

def ClipByValue(*, t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None) -> Any:
    """Keep t between two bounds, each a scalar or of its shape."""

def Concat(*, concat_dim: Any, values: Any, name: str | None = None) -> Any:
    """ConcatV2, with the axis first."""

def ConcatV2(*, values: Any, axis: Any, name: str | None = None) -> Any:
    """Join tensors along an axis."""

def ConjugateTranspose(*, x: Any, perm: Any, name: str | None = None) -> Any:
    """The complex conjugate of Transpose."""

def Conv(
    *,
    input: Any,
    filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["CHANNELS_FIRST", "CHANNELS_LAST"] = "CHANNELS_LAST",
    dilations: Sequence[int] = [],
    batch_dims: int = 1,
    groups: int = 1,
    name: str | None = None,
) -> Any:
    """Conv2D or Conv3D, as the filter's rank says, with any number of batch axes."""

def Conv2D(
    *,
    input: Any,
    filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """A 2-D convolution with an HWIO filter. A filter with fewer channels than the input makes groups."""

def Conv2DBackpropFilter(
    *,
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of Conv2D with respect to its filter."""

def Conv2DBackpropInput(
    *,
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of Conv2D with respect to its input. `input_sizes` may be just the height and width."""

def Conv3D(
    *,
    input: Any,
    filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """A 3-D convolution with a DHWIO filter. A filter with fewer channels than the input makes groups."""

def Conv3DBackpropFilterV2(
    *,
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of Conv3D with respect to its filter."""

def Conv3DBackpropInputV2(
    *,
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of Conv3D with respect to its input."""

def Cumprod(*, x: Any, axis: Any, exclusive: bool = False, reverse: bool = False, name: str | None = None) -> Any:
    """The running product along an axis."""

def Cumsum(*, x: Any, axis: Any, exclusive: bool = False, reverse: bool = False, name: str | None = None) -> Any:
    """The running sum along an axis."""

def DepthToSpace(
    *, input: Any, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None
) -> Any:
    """Undo SpaceToDepth."""

def DepthwiseConv2dNative(
    *,
    input: Any,
    filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """Convolve each channel on its own, with a filter [height, width, channels, multiplier]."""

def DepthwiseConv2dNativeBackpropFilter(
    *,
    input: Any,
    filter_sizes: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of DepthwiseConv2dNative with respect to its filter."""

def DepthwiseConv2dNativeBackpropInput(
    *,
    input_sizes: Any,
    filter: Any,
    out_backprop: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> Any:
    """The gradient of DepthwiseConv2dNative with respect to its input."""

def Dequantize(
    *,
    input: Any,
    min_range: Any,
    max_range: Any,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Any:
    """Codes to the floats that they stand for."""

def Dilation2D(
    *,
    input: Any,
    filter: Any,
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> Any:
    """Grey-scale dilation: the largest sum of a pixel and its tap. Padding and NaNs are never the largest."""

def Div(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x / y. For integers it is rounded toward zero."""

def DivNoNan(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x / y, or 0 where y is 0."""

def Einsum(*, inputs: Any, equation: Any, name: str | None = None) -> Any:
    """Products, sums and transposes of one or two tensors, as in `bij,bjk->bik`."""

def Elu(*, features: Any, name: str | None = None) -> Any:
    """exp(features) - 1 below zero, and features above."""

def EluGrad(*, gradients: Any, outputs: Any, name: str | None = None) -> Any:
    """The gradient of Elu."""

def EuclideanNorm(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The root of the sum of squares over some axes."""

def Exp(*, x: Any, name: str | None = None) -> Any:
    """e to the power of x."""

def ExpandDims(*, input: Any, axis: Any, name: str | None = None) -> Any:
    """Insert an axis of size 1."""

def Expm1(*, x: Any, name: str | None = None) -> Any:
    """exp(x) - 1, precise near zero."""

def ExtractImagePatches(
    *,
    images: Any,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> Any:
    """The pixels under each window of NHWC images, row by row, as the channels of one pixel."""

def ExtractVolumePatches(
    *,
    input: Any,
    ksizes: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> Any:
    """ExtractImagePatches on NDHWC volumes."""

def FakeQuantWithMinMaxArgs(
    *,
    inputs: Any,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> Any:
    """Round to one of 2^num_bits values, in a range that is moved so that 0 is one of them."""

def FakeQuantWithMinMaxVars(
    *, inputs: Any, min: Any, max: Any, num_bits: int = 8, narrow_range: bool = False, name: str | None = None
) -> Any:
    """FakeQuantWithMinMaxArgs, with the range as tensors."""

def FakeQuantWithMinMaxVarsPerChannel(
    *, inputs: Any, min: Any, max: Any, num_bits: int = 8, narrow_range: bool = False, name: str | None = None
) -> Any:
    """FakeQuantWithMinMaxVars, with a range for each place on the last axis."""

def Fill(*, dims: Any, value: Any, name: str | None = None) -> Any:
    """One value throughout."""

def Floor(*, x: Any, name: str | None = None) -> Any:
    """x, rounded down."""

def FloorDiv(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x / y, rounded down."""

def FloorMod(*, x: Any, y: Any, name: str | None = None) -> Any:
    """The remainder of FloorDiv, which has the sign of y."""

def FusedBatchNorm(
    *,
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNorm:
    """FusedBatchNormV2 for float32."""

def FusedBatchNormGrad(
    *,
    y_backprop: Any,
    x: Any,
    scale: Any,
    reserve_space_1: Any,
    reserve_space_2: Any,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormGradients:
    """The gradients of FusedBatchNorm."""

def FusedBatchNormGradV2(
    *,
    y_backprop: Any,
    x: Any,
    scale: Any,
    reserve_space_1: Any,
    reserve_space_2: Any,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormGradients:
    """The gradients of FusedBatchNormV2."""

def FusedBatchNormGradV3(
    *,
    y_backprop: Any,
    x: Any,
    scale: Any,
    reserve_space_1: Any,
    reserve_space_2: Any,
    reserve_space_3: Any,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormGradientsV3:
    """The gradients of FusedBatchNormV3. The first two reserves are the mean and variance that it used."""

def FusedBatchNormV2(
    *,
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNorm:
    """FusedBatchNormV3 on images, without its last result."""

def FusedBatchNormV3(
    *,
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any,
    variance: Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormV3:
    """Normalize each channel by the given statistics or, in training, by the batch's, and update them."""

def FusedPadConv2D(
    *,
    input: Any,
    paddings: Any,
    filter: Any,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> Any:
    """MirrorPad, then Conv2D on NHWC images."""

def FusedResizeAndPadConv2D(
    *,
    input: Any,
    size: Any,
    paddings: Any,
    filter: Any,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    resize_align_corners: bool = False,
    name: str | None = None,
) -> Any:
    """A bilinear resize to `size`, MirrorPad, then Conv2D on NHWC images."""

def Gather(*, params: Any, indices: Any, validate_indices: bool = True, name: str | None = None) -> Any:
    """GatherV2 along the first axis."""

def GatherV2(*, params: Any, indices: Any, axis: Any, batch_dims: int = 0, name: str | None = None) -> Any:
    """The slices at `indices` along an axis. The first `batch_dims` axes of both run together."""

def Identity(*, input: Any, name: str | None = None) -> Any:
    """The input, unchanged."""

def Inv(*, x: Any, name: str | None = None) -> Any:
    """Reciprocal, under its earlier name."""

def InvGrad(*, y: Any, dy: Any, name: str | None = None) -> Any:
    """The gradient of Inv."""

def L2Loss(*, t: Any, name: str | None = None) -> Any:
    """Half the sum of squares."""

def LRN(
    *,
    input: Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    name: str | None = None,
) -> Any:
    """input / (bias + alpha * s) ** beta, where s sums the squares of the channels within `depth_radius`."""

def LRNGrad(
    *,
    input_grads: Any,
    input_image: Any,
    output_image: Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    name: str | None = None,
) -> Any:
    """The gradient of LRN."""

def LeakyRelu(*, features: Any, alpha: float = 0.2, name: str | None = None) -> Any:
    """features above zero, and alpha times features elsewhere."""

def LeakyReluGrad(*, gradients: Any, features: Any, alpha: float = 0.2, name: str | None = None) -> Any:
    """The gradient of LeakyRelu."""

def Log(*, x: Any, name: str | None = None) -> Any:
    """The natural logarithm."""

def Log1p(*, x: Any, name: str | None = None) -> Any:
    """log(1 + x), precise near zero."""

def LogSoftmax(*, logits: Any, name: str | None = None) -> Any:
    """The logarithm of Softmax."""

def MatMul(
    *,
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> Any:
    """The product of two matrices."""

def Max(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The largest value over some axes, or NaN if there is one."""

def MaxPool(
    *,
    input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """The largest value under each window, across pixels or across channels. Padding is never the largest."""

def MaxPool3D(
    *,
    input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> Any:
    """MaxPool on volumes."""

def MaxPool3DGrad(
    *,
    orig_input: Any,
    orig_output: Any,
    grad: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> Any:
    """The gradient of MaxPool3D. Among equal maxima, the first in row-major order gets it all."""

def MaxPoolGrad(
    *,
    orig_input: Any,
    orig_output: Any,
    grad: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """The gradient of MaxPool. Among equal maxima, the first in row-major order gets it all."""

def MaxPoolGradV2(
    *,
    orig_input: Any,
    orig_output: Any,
    grad: Any,
    ksize: Any,
    strides: Any,
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """MaxPoolGrad, with the window and strides as inputs."""

def MaxPoolV2(
    *,
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> Any:
    """MaxPool, with the window and strides as inputs."""

def MaxPoolWithArgmax(
    *,
    input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    Targmax: Any = "int64",
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> _Maxima:
    """MaxPool on NHWC images, and the flat index of each window's first maximum."""

def Maximum(*, x: Any, y: Any, name: str | None = None) -> Any:
    """The larger of x and y, or NaN if either is."""

def Mean(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The mean over some axes. For integers it is rounded toward zero."""

def Min(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The smallest value over some axes, or NaN if there is one."""

def Minimum(*, x: Any, y: Any, name: str | None = None) -> Any:
    """The smaller of x and y, or NaN if either is."""

def MirrorPad(*, input: Any, paddings: Any, mode: Literal["REFLECT", "SYMMETRIC"], name: str | None = None) -> Any:
    """Pad with mirror images. SYMMETRIC repeats the edge element, and REFLECT does not."""

def MirrorPadGrad(*, input: Any, paddings: Any, mode: Literal["REFLECT", "SYMMETRIC"], name: str | None = None) -> Any:
    """The gradient of MirrorPad: the borders are folded back and added."""

def Mod(*, x: Any, y: Any, name: str | None = None) -> Any:
    """The remainder of TruncateDiv, which has the sign of x."""

def Mul(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x times y."""

def MulNoNan(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x times y, or 0 where y is 0."""

def Neg(*, x: Any, name: str | None = None) -> Any:
    """-x."""

def OnesLike(*, x: Any, name: str | None = None) -> Any:
    """Ones, in the shape and dtype of x."""

def Pack(*, values: Any, axis: int = 0, name: str | None = None) -> Any:
    """Stack tensors of one shape along a new axis."""

def Pad(*, input: Any, paddings: Any, name: str | None = None) -> Any:
    """Pad each axis with zeros."""

def PadV2(*, input: Any, paddings: Any, constant_values: Any, name: str | None = None) -> Any:
    """Pad each axis with one value."""

def Pow(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x to the power of y."""

def PreventGradient(*, input: Any, message: Any = "", name: str | None = None) -> Any:
    """The input, unchanged."""

def Prod(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The product over some axes."""

def QuantizeAndDequantizeV2(
    *,
    input: Any,
    input_min: Any,
    input_max: Any,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> Any:
    """Round to multiples of a step, such that `num_bits` cover the given range, or else the input's own."""

def QuantizeAndDequantizeV3(
    *,
    input: Any,
    input_min: Any,
    input_max: Any,
    num_bits: Any,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> Any:
    """QuantizeAndDequantizeV2, with `num_bits` as a tensor."""

def QuantizeAndDequantizeV4(
    *,
    input: Any,
    input_min: Any,
    input_max: Any,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> Any:
    """QuantizeAndDequantizeV2 with another gradient."""

def QuantizeDownAndShrinkRange(
    *, input: Any, input_min: Any, input_max: Any, out_type: Any, name: str | None = None
) -> _Requantized:
    """Requantize to the RequantizationRange."""

def QuantizeV2(
    *,
    input: Any,
    min_range: Any,
    max_range: Any,
    T: Any,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
    name: str | None = None,
) -> _Requantized:
    """Floats to codes of type `T`, with the range that the codes stand for."""

def QuantizedAdd(
    *, x: Any, y: Any, min_x: Any, max_x: Any, min_y: Any, max_y: Any, Toutput: Any = "int32", name: str | None = None
) -> _Combined:
    """x + y as qint32, broadcast as in NumPy, in a range 2^14 times the larger of theirs."""

def QuantizedAvgPool(
    *,
    input: Any,
    min_input: Any,
    max_input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Quantized:
    """AvgPool on codes, rounding quint8 down and qint8 to the nearest. The range passes through."""

def QuantizedBiasAdd(
    *,
    input: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_bias: Any,
    max_bias: Any,
    out_type: Any,
    name: str | None = None,
) -> _Biased:
    """Add a code to each channel. Gives qint32, in a range 2^17 times the larger of the two."""

def QuantizedConcat(
    *, concat_dim: Any, values: Any, input_mins: Any, input_maxes: Any, name: str | None = None
) -> _Requantized:
    """Join codes along an axis, in a range that holds 0 and all of theirs."""

def QuantizedConv2D(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """A convolution of codes less their zero points, as qint32. A qint8 filter gives oneDNN's form, which has none."""

def QuantizedConv2DAndRelu(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then ReLU. Gives qint32."""

def QuantizedConv2DAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then ReLU. Gives codes in the frozen range."""

def QuantizedConv2DAndRequantize(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution. Gives codes in the frozen range."""

def QuantizedConv2DPerChannel(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution. Gives qint32."""

def QuantizedConv2DWithBias(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias. Gives qint32."""

def QuantizedConv2DWithBiasAndRelu(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, ReLU. Gives qint32."""

def QuantizedConv2DWithBiasAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, ReLU. Gives codes in the frozen range."""

def QuantizedConv2DWithBiasAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias. Gives codes in the frozen range."""

def QuantizedConv2DWithBiasSignedSumAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    summand: Any,
    min_summand: Any,
    max_summand: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives codes in the frozen range, up to 127."""

def QuantizedConv2DWithBiasSumAndRelu(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    summand: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives qint32."""

def QuantizedConv2DWithBiasSumAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    summand: Any,
    min_summand: Any,
    max_summand: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives codes in the frozen range."""

def QuantizedDepthwiseConv2D(
    *,
    input: Any,
    filter: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution. Gives qint32."""

def QuantizedDepthwiseConv2DWithBias(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution, then a bias. Gives qint32."""

def QuantizedDepthwiseConv2DWithBiasAndRelu(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution, then a bias, ReLU. Gives qint32."""

def QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize(
    *,
    input: Any,
    filter: Any,
    bias: Any,
    min_input: Any,
    max_input: Any,
    min_filter: Any,
    max_filter: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution, then a bias, ReLU. Gives codes in the frozen range."""

def QuantizedMatMul(
    *,
    a: Any,
    b: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    Toutput: Any = "int32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    Tactivation: Any = "uint8",
    name: str | None = None,
) -> _QuantizedProduct:
    """The product of two matrices of codes less their zero points, as qint32."""

def QuantizedMatMulWithBias(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    Toutput: Any = "int32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias. Gives qint32."""

def QuantizedMatMulWithBiasAndDequantize(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    Toutput: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> Any:
    """An int8 matmul, then a bias. Gives floats."""

def QuantizedMatMulWithBiasAndRelu(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    Toutput: Any = "int32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias, ReLU. Gives qint32."""

def QuantizedMatMulWithBiasAndReluAndRequantize(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    Toutput: Any = "uint8",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias, ReLU. Gives codes in the frozen range."""

def QuantizedMatMulWithBiasAndRequantize(
    *,
    a: Any,
    b: Any,
    bias: Any,
    min_a: Any,
    max_a: Any,
    min_b: Any,
    max_b: Any,
    min_freezed_output: Any,
    max_freezed_output: Any,
    Toutput: Any = "uint8",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias. Gives codes in the frozen range."""

def QuantizedMaxPool(
    *,
    input: Any,
    min_input: Any,
    max_input: Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Quantized:
    """MaxPool on codes. The range passes through."""

def QuantizedMul(
    *, x: Any, y: Any, min_x: Any, max_x: Any, min_y: Any, max_y: Any, Toutput: Any = "int32", name: str | None = None
) -> _Combined:
    """x * y as qint32, broadcast as in NumPy."""

def QuantizedRelu(
    *, features: Any, min_features: Any, max_features: Any, out_type: Any = "uint8", name: str | None = None
) -> _Activations:
    """Raise codes to the code of 0. The range passes through."""

def QuantizedRelu6(
    *, features: Any, min_features: Any, max_features: Any, out_type: Any = "uint8", name: str | None = None
) -> _Activations:
    """Keep codes between those of 0 and 6. The range passes through."""

def QuantizedReshape(
    *, tensor: Any, shape: Any, input_min: Any, input_max: Any, name: str | None = None
) -> _Requantized:
    """Reshape. The range passes through."""

def QuantizedResizeBilinear(
    *,
    images: Any,
    size: Any,
    min: Any,
    max: Any,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    name: str | None = None,
) -> _Resized:
    """ResizeBilinear on codes, in TensorFlow's fixed point. The range passes through."""

def Range(*, start: Any, limit: Any, delta: Any, name: str | None = None) -> Any:
    """From start up to limit, which is left out, in steps of delta."""

def Rank(*, input: Any, name: str | None = None) -> Any:
    """The number of axes."""

def RealDiv(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x / y."""

def Reciprocal(*, x: Any, name: str | None = None) -> Any:
    """1 / x."""

def ReciprocalGrad(*, y: Any, dy: Any, name: str | None = None) -> Any:
    """The gradient of Reciprocal."""

def Relu(*, features: Any, name: str | None = None) -> Any:
    """max(features, 0). A NaN stays a NaN."""

def Relu6(*, features: Any, name: str | None = None) -> Any:
    """Relu, but at most 6."""

def Relu6Grad(*, gradients: Any, features: Any, name: str | None = None) -> Any:
    """The gradient of Relu6."""

def ReluGrad(*, gradients: Any, features: Any, name: str | None = None) -> Any:
    """The gradient of Relu."""

def RequantizationRange(*, input: Any, input_min: Any, input_max: Any, name: str | None = None) -> _OutputRange:
    """The range that the codes really use, from 0 or below."""

def RequantizationRangePerChannel(
    *, input: Any, input_min: Any, input_max: Any, clip_value_max: float, name: str | None = None
) -> _OutputRange:
    """One range for all channels, up to `clip_value_max`: from 0 if no code is negative, and else symmetric."""

def Requantize(
    *,
    input: Any,
    input_min: Any,
    input_max: Any,
    requested_output_min: Any,
    requested_output_max: Any,
    out_type: Any,
    name: str | None = None,
) -> _Requantized:
    """qint32 codes to bytes in the requested range."""

def RequantizePerChannel(
    *,
    input: Any,
    input_min: Any,
    input_max: Any,
    requested_output_min: Any,
    requested_output_max: Any,
    out_type: Any = "uint8",
    name: str | None = None,
) -> _Requantized:
    """qint32 codes with a range for each channel to bytes in one range, without zero points."""

def Reshape(*, tensor: Any, shape: Any, name: str | None = None) -> Any:
    """The same elements in another shape, in which one size may be -1."""

def ResizeArea(*, images: Any, size: Any, align_corners: bool = False, name: str | None = None) -> Any:
    """The mean of the area that each new pixel covers. The result is float32."""

def ResizeBicubic(
    *, images: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> Any:
    """Blend the sixteen nearest pixels. The result is float32."""

def ResizeBilinear(
    *, images: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> Any:
    """Blend the four nearest pixels. The result is float32."""

def ResizeBilinearGrad(
    *,
    grads: Any,
    original_image: Any,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    name: str | None = None,
) -> Any:
    """The gradient of ResizeBilinear. Only the shape and dtype of `original_image` count."""

def ResizeNearestNeighbor(
    *, images: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> Any:
    """Take the nearest pixel."""

def ResizeNearestNeighborGrad(
    *, grads: Any, size: Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> Any:
    """The gradient of ResizeNearestNeighbor, for images of `size`."""

def ReverseV2(*, tensor: Any, axis: Any, name: str | None = None) -> Any:
    """Reverse some axes."""

def Rint(*, x: Any, name: str | None = None) -> Any:
    """Round, for floats."""

def Round(*, x: Any, name: str | None = None) -> Any:
    """The nearest whole number. Halves go to the even one."""

def Rsqrt(*, x: Any, name: str | None = None) -> Any:
    """1 / sqrt(x)."""

def RsqrtGrad(*, y: Any, dy: Any, name: str | None = None) -> Any:
    """The gradient of Rsqrt."""

def Selu(*, features: Any, name: str | None = None) -> Any:
    """Elu, scaled so that a layer keeps its mean and variance."""

def SeluGrad(*, gradients: Any, outputs: Any, name: str | None = None) -> Any:
    """The gradient of Selu."""

def Shape(*, input: Any, out_type: Any = "int32", name: str | None = None) -> Any:
    """The sizes of the axes."""

def ShapeN(*, input: Any, out_type: Any = "int32", name: str | None = None) -> list[Any]:
    """The Shape of each tensor."""

def Sigmoid(*, x: Any, name: str | None = None) -> Any:
    """1 / (1 + exp(-x))."""

def SigmoidGrad(*, y: Any, dy: Any, name: str | None = None) -> Any:
    """The gradient of Sigmoid."""

def Sign(*, x: Any, name: str | None = None) -> Any:
    """-1, 0 or 1. A NaN stays a NaN."""

def Size(*, input: Any, out_type: Any = "int32", name: str | None = None) -> Any:
    """The number of elements."""

def Slice(*, input: Any, begin: Any, size: Any, name: str | None = None) -> Any:
    """The block that starts at `begin`. A size of -1 takes the rest of its axis."""

def Snapshot(*, input: Any, name: str | None = None) -> Any:
    """The input, unchanged."""

def Softmax(*, logits: Any, name: str | None = None) -> Any:
    """Exponentials that sum to 1 along the last axis."""

def SoftmaxCrossEntropyWithLogits(*, features: Any, labels: Any, name: str | None = None) -> _CrossEntropy:
    """Each row's loss against a distribution, and the gradient of that loss."""

def Softplus(*, features: Any, name: str | None = None) -> Any:
    """log(1 + exp(features))."""

def SoftplusGrad(*, gradients: Any, features: Any, name: str | None = None) -> Any:
    """The gradient of Softplus."""

def Softsign(*, features: Any, name: str | None = None) -> Any:
    """features / (1 + abs(features))."""

def SoftsignGrad(*, gradients: Any, features: Any, name: str | None = None) -> Any:
    """The gradient of Softsign."""

def SpaceToBatch(*, input: Any, paddings: Any, block_size: int, name: str | None = None) -> Any:
    """SpaceToBatchND with square blocks, on NHWC images."""

def SpaceToBatchND(*, input: Any, block_shape: Any, paddings: Any, name: str | None = None) -> Any:
    """Pad the axes after the batch with zeros, and make a batch of each place in a block."""

def SpaceToDepth(
    *, input: Any, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None
) -> Any:
    """Make each square block of pixels one pixel, with all of their channels."""

def SparseSoftmaxCrossEntropyWithLogits(*, features: Any, labels: Any, name: str | None = None) -> _CrossEntropy:
    """Each row's loss against one class, and the gradient of that loss."""

def Split(*, axis: Any, value: Any, num_split: int, name: str | None = None) -> list[Any]:
    """Cut an axis into equal parts."""

def SplitV(*, value: Any, size_splits: Any, axis: Any, num_split: int, name: str | None = None) -> list[Any]:
    """Cut an axis into parts of the given sizes, one of which may be -1."""

def Sqrt(*, x: Any, name: str | None = None) -> Any:
    """The square root."""

def SqrtGrad(*, y: Any, dy: Any, name: str | None = None) -> Any:
    """The gradient of Sqrt."""

def Square(*, x: Any, name: str | None = None) -> Any:
    """x times x."""

def SquaredDifference(*, x: Any, y: Any, name: str | None = None) -> Any:
    """The square of the distance between x and y."""

def Squeeze(*, input: Any, axis: Sequence[int] = [], name: str | None = None) -> Any:
    """Drop the given axes of size 1, or all of them."""

def StopGradient(*, input: Any, name: str | None = None) -> Any:
    """The input, unchanged."""

def StridedSlice(
    *,
    input: Any,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    name: str | None = None,
) -> Any:
    """NumPy's basic indexing. Bit i of a mask speaks of entry i of begin, end and strides."""

def StridedSliceGrad(
    *,
    shape: Any,
    begin: Any,
    end: Any,
    strides: Any,
    dy: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    name: str | None = None,
) -> Any:
    """Zeros, with dy where StridedSlice would read."""

def Sub(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x - y."""

def Sum(*, input: Any, axis: Any, keep_dims: bool = False, name: str | None = None) -> Any:
    """The sum over some axes."""

def Tanh(*, x: Any, name: str | None = None) -> Any:
    """The hyperbolic tangent."""

def TanhGrad(*, y: Any, dy: Any, name: str | None = None) -> Any:
    """The gradient of Tanh."""

def Tile(*, input: Any, multiples: Any, name: str | None = None) -> Any:
    """Repeat the whole input along each axis."""

def Transpose(*, x: Any, perm: Any, name: str | None = None) -> Any:
    """Axis i of the result is axis perm[i] of x."""

def TruncateDiv(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x / y, rounded toward zero."""

def TruncateMod(*, x: Any, y: Any, name: str | None = None) -> Any:
    """Mod, under its later name."""

def UniformDequantize(
    *,
    input: Any,
    scales: Any,
    zero_points: Any,
    Tout: Any,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """(input - zero point) * scale."""

def UniformQuantize(
    *,
    input: Any,
    scales: Any,
    zero_points: Any,
    Tout: Any,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """input / scale + zero point, with halves rounded up."""

def UniformQuantizedAdd(
    *,
    lhs: Any,
    rhs: Any,
    lhs_scales: Any,
    lhs_zero_points: Any,
    rhs_scales: Any,
    rhs_zero_points: Any,
    output_scales: Any,
    output_zero_points: Any,
    lhs_quantization_min_val: int,
    lhs_quantization_max_val: int,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """lhs + rhs, each first brought to the output's scale. They broadcast as in NumPy."""

def UniformQuantizedClipByValue(
    *,
    operand: Any,
    min: Any,
    max: Any,
    scales: Any,
    zero_points: Any,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """Keep codes between `min` and `max`, which have their scales and zero points."""

def UniformQuantizedConvolution(
    *,
    lhs: Any,
    rhs: Any,
    lhs_scales: Any,
    lhs_zero_points: Any,
    rhs_scales: Any,
    rhs_zero_points: Any,
    output_scales: Any,
    output_zero_points: Any,
    Tout: Any,
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    lhs_quantization_min_val: int,
    lhs_quantization_max_val: int,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    window_strides: Sequence[int] = [],
    explicit_padding: Sequence[int] = [],
    lhs_dilation: Sequence[int] = [],
    rhs_dilation: Sequence[int] = [],
    batch_group_count: int = 1,
    feature_group_count: int = 1,
    dimension_numbers: Any = b"",
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """A convolution of codes, of any rank and layout (by default NCHW and OIHW), as qint32 in the output's scale."""

def UniformQuantizedConvolutionHybrid(
    *,
    lhs: Any,
    rhs: Any,
    rhs_scales: Any,
    rhs_zero_points: Any,
    Tout: Any,
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    window_strides: Sequence[int] = [],
    explicit_padding: Sequence[int] = [],
    lhs_dilation: Sequence[int] = [],
    rhs_dilation: Sequence[int] = [],
    batch_group_count: int = 1,
    feature_group_count: int = 1,
    dimension_numbers: Any = b"",
    rhs_quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """A convolution of floats with codes. Each batch item is first quantized to int8 over its own range."""

def UniformQuantizedDot(
    *,
    lhs: Any,
    rhs: Any,
    lhs_scales: Any,
    lhs_zero_points: Any,
    rhs_scales: Any,
    rhs_zero_points: Any,
    output_scales: Any,
    output_zero_points: Any,
    Tout: Any,
    lhs_quantization_min_val: int,
    lhs_quantization_max_val: int,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """The product of two matrices of codes, as qint32 in the output's scale."""

def UniformQuantizedDotHybrid(
    *,
    lhs: Any,
    rhs: Any,
    rhs_scales: Any,
    rhs_zero_points: Any,
    Tout: Any,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    rhs_quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """Floats times a matrix of codes. Each row of `lhs` is first quantized to int8 over its own range."""

def UniformRequantize(
    *,
    input: Any,
    input_scales: Any,
    input_zero_points: Any,
    output_scales: Any,
    output_zero_points: Any,
    Tout: Any,
    input_quantization_min_val: int,
    input_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    input_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
    name: str | None = None,
) -> Any:
    """Codes to qint8 codes with other scales and zero points."""

def Unpack(*, value: Any, num: int, axis: int = 0, name: str | None = None) -> list[Any]:
    """The slices along an axis, without that axis."""

def Xdivy(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x / y, or 0 where x is 0."""

def XlaConcatND(
    *, inputs: Any, num_concats: Sequence[int], paddings: Sequence[int] = [], name: str | None = None
) -> Any:
    """Undo XlaSplitND: join blocks in row-major order, and drop `paddings` elements from the end of each axis."""

def XlaConv(
    *,
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
    name: str | None = None,
) -> Any:
    """A convolution of any rank and layout, with both dilations, feature groups and padding that may crop."""

def XlaConvV2(
    *,
    lhs: Any,
    rhs: Any,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    feature_group_count: Any,
    dimension_numbers: Any,
    precision_config: Any,
    preferred_element_type: Any,
    batch_group_count: int = 1,
    name: str | None = None,
) -> Any:
    """XlaConv with batch groups, and with a dtype for each operand and for the result."""

def XlaDot(*, lhs: Any, rhs: Any, dimension_numbers: Any, precision_config: Any, name: str | None = None) -> Any:
    """A product over any axes. The result has the batch axes, then the others of `lhs`, then those of `rhs`."""

def XlaDotV2(
    *,
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    precision_config: Any,
    preferred_element_type: Any,
    name: str | None = None,
) -> Any:
    """XlaDot with a dtype for each operand and for the result."""

def XlaDynamicSlice(*, input: Any, start_indices: Any, size_indices: Any, name: str | None = None) -> Any:
    """A block of a given size. Its start may be found at run time, and is moved until the block fits."""

def XlaDynamicUpdateSlice(*, input: Any, update: Any, indices: Any, name: str | None = None) -> Any:
    """A copy with one block replaced. Its start may be found at run time, and is moved until the block fits."""

def XlaPad(
    *,
    input: Any,
    padding_value: Any,
    padding_low: Any,
    padding_high: Any,
    padding_interior: Any,
    name: str | None = None,
) -> Any:
    """Put `padding_value` between elements, and then before and after them. A negative edge crops."""

def XlaSplitND(
    *, input: Any, N: int, num_splits: Sequence[int], paddings: Sequence[int] = [], name: str | None = None
) -> list[Any]:
    """Append `paddings` zeros to each axis, and cut it into `num_splits` equal parts, in row-major order."""

def Xlog1py(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x log(1 + y), or 0 where x is 0."""

def Xlogy(*, x: Any, y: Any, name: str | None = None) -> Any:
    """x log(y), or 0 where x is 0."""

def ZerosLike(*, x: Any, name: str | None = None) -> Any:
    """Zeros, in the shape and dtype of x."""
