# Written by scripts/generate.py.
from collections.abc import Sequence
from typing import Any as _Any
from typing import Literal, NamedTuple

class _Activations(NamedTuple):
    activations: _Any
    min_activations: _Any
    max_activations: _Any

class _BatchNorm(NamedTuple):
    y: _Any
    batch_mean: _Any
    batch_variance: _Any
    reserve_space_1: _Any
    reserve_space_2: _Any

class _BatchNormGradients(NamedTuple):
    x_backprop: _Any
    scale_backprop: _Any
    offset_backprop: _Any
    reserve_space_3: _Any
    reserve_space_4: _Any

class _BatchNormGradientsV3(NamedTuple):
    x_backprop: _Any
    scale_backprop: _Any
    offset_backprop: _Any
    reserve_space_4: _Any
    reserve_space_5: _Any

class _BatchNormV3(NamedTuple):
    y: _Any
    batch_mean: _Any
    batch_variance: _Any
    reserve_space_1: _Any
    reserve_space_2: _Any
    reserve_space_3: _Any

class _Biased(NamedTuple):
    output: _Any
    min_out: _Any
    max_out: _Any

class _Combined(NamedTuple):
    z: _Any
    min_z: _Any
    max_z: _Any

class _CrossEntropy(NamedTuple):
    loss: _Any
    backprop: _Any

class _Detections(NamedTuple):
    nmsed_boxes: _Any
    nmsed_scores: _Any
    nmsed_classes: _Any
    valid_detections: _Any

class _Difference(NamedTuple):
    out: _Any
    idx: _Any

class _GRUStep(NamedTuple):
    r: _Any
    u: _Any
    c: _Any
    h: _Any

class _KeyCounter(NamedTuple):
    key: _Any
    counter: _Any

class _KeyCounterAlg(NamedTuple):
    key: _Any
    counter: _Any
    alg: _Any

class _LSTMSteps(NamedTuple):
    i: _Any
    cs: _Any
    f: _Any
    o: _Any
    ci: _Any
    co: _Any
    h: _Any

class _LogDeterminant(NamedTuple):
    sign: _Any
    log_abs_determinant: _Any

class _Maxima(NamedTuple):
    output: _Any
    argmax: _Any

class _OutputRange(NamedTuple):
    output_min: _Any
    output_max: _Any

class _Quantized(NamedTuple):
    output: _Any
    min_output: _Any
    max_output: _Any

class _QuantizedProduct(NamedTuple):
    out: _Any
    min_out: _Any
    max_out: _Any

class _ReducedAxes(NamedTuple):
    r0: _Any
    r1: _Any

class _Requantized(NamedTuple):
    output: _Any
    output_min: _Any
    output_max: _Any

class _Resized(NamedTuple):
    resized_images: _Any
    out_min: _Any
    out_max: _Any

class _ScoredSelection(NamedTuple):
    selected_indices: _Any
    selected_scores: _Any
    valid_outputs: _Any

class _Selection(NamedTuple):
    selected_indices: _Any
    valid_outputs: _Any

class _Top(NamedTuple):
    values: _Any
    indices: _Any

def Abs(*, x: _Any, name: str | None = None) -> _Any:
    """The magnitude of x."""

def AccumulateNV2(*, inputs: _Any, shape: _Any, name: str | None = None) -> _Any:
    """AddN, for tensors that fit a shape."""

def Acos(*, x: _Any, name: str | None = None) -> _Any:
    """The inverse of Cos."""

def Acosh(*, x: _Any, name: str | None = None) -> _Any:
    """The inverse of Cosh."""

def Add(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """AddV2, as TensorFlow 1 names it."""

def AddN(*, inputs: _Any, name: str | None = None) -> _Any:
    """The sum of tensors of one shape."""

def AddV2(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x + y, broadcast as in NumPy."""

def All(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """Whether all values over some axes are true."""

def Angle(*, input: _Any, Tout: _Any = "float32", name: str | None = None) -> _Any:
    """The argument, from -pi to pi."""

def Any(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """Whether any value over some axes is true."""

def ApproximateEqual(*, x: _Any, y: _Any, tolerance: float = 1e-05, name: str | None = None) -> _Any:
    """Whether x and y are at most `tolerance` apart."""

def ArgMax(*, input: _Any, dimension: _Any, output_type: _Any = "int64", name: str | None = None) -> _Any:
    """The first index of the largest value along an axis. NaNs are passed over."""

def ArgMin(*, input: _Any, dimension: _Any, output_type: _Any = "int64", name: str | None = None) -> _Any:
    """The first index of the smallest value along an axis. NaNs are passed over."""

def Asin(*, x: _Any, name: str | None = None) -> _Any:
    """The inverse of Sin."""

def Asinh(*, x: _Any, name: str | None = None) -> _Any:
    """The inverse of Sinh."""

def Atan(*, x: _Any, name: str | None = None) -> _Any:
    """The inverse of Tan."""

def Atan2(*, y: _Any, x: _Any, name: str | None = None) -> _Any:
    """The angle of the point (x, y)."""

def Atanh(*, x: _Any, name: str | None = None) -> _Any:
    """The inverse of Tanh."""

def AudioSpectrogram(
    *, input: _Any, window_size: int, stride: int, magnitude_squared: bool = False, name: str | None = None
) -> _Any:
    """From [samples, channels] to the magnitudes [channels, frames, frequencies], under a Hann window."""

def AvgPool(
    *,
    value: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> _Any:
    """The mean under each window. Padding does not count."""

def AvgPool3D(
    *,
    input: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> _Any:
    """AvgPool on volumes."""

def AvgPool3DGrad(
    *,
    orig_input_shape: _Any,
    grad: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> _Any:
    """The gradient of AvgPool3D."""

def AvgPoolGrad(
    *,
    orig_input_shape: _Any,
    grad: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> _Any:
    """The gradient of AvgPool."""

def BatchMatMul(
    *,
    x: _Any,
    y: _Any,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> _Any:
    """MatMul on the last two axes. The others must be equal."""

def BatchMatMulV2(
    *,
    x: _Any,
    y: _Any,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> _Any:
    """MatMul on the last two axes. The others broadcast."""

def BatchMatMulV3(
    *,
    x: _Any,
    y: _Any,
    Tout: _Any,
    adj_x: bool = False,
    adj_y: bool = False,
    grad_x: bool = False,
    grad_y: bool = False,
    name: str | None = None,
) -> _Any:
    """BatchMatMulV2, which can also sum products of bytes in int32."""

def BatchNormWithGlobalNormalization(
    *,
    t: _Any,
    m: _Any,
    v: _Any,
    beta: _Any,
    gamma: _Any,
    variance_epsilon: float,
    scale_after_normalization: bool,
    name: str | None = None,
) -> _Any:
    """Batch normalization of NHWC images by a given mean and variance, as the earliest graphs have it."""

def BatchToSpace(*, input: _Any, crops: _Any, block_size: int, name: str | None = None) -> _Any:
    """BatchToSpaceND with square blocks, on NHWC images."""

def BatchToSpaceND(*, input: _Any, block_shape: _Any, crops: _Any, name: str | None = None) -> _Any:
    """Undo SpaceToBatchND, and crop."""

def BiasAdd(*, value: _Any, bias: _Any, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None) -> _Any:
    """Add a value to each channel."""

def BiasAddGrad(*, out_backprop: _Any, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None) -> _Any:
    """The sum of each channel."""

def BiasAddV1(*, value: _Any, bias: _Any, name: str | None = None) -> _Any:
    """BiasAdd, from before it had a data format."""

def Bincount(*, arr: _Any, size: _Any, weights: _Any, name: str | None = None) -> _Any:
    """How often each number below `size` occurs, or the sum of its weights if there are any."""

def Bitcast(*, input: _Any, type: _Any, name: str | None = None) -> _Any:
    """The same bytes as another dtype. A narrower one adds a last axis, and a wider one takes it away."""

def BitwiseAnd(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The bits that are set in both."""

def BitwiseOr(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The bits that are set in either."""

def BitwiseXor(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The bits that differ."""

def BlockLSTM(
    *,
    seq_len_max: _Any,
    x: _Any,
    cs_prev: _Any,
    h_prev: _Any,
    w: _Any,
    wci: _Any,
    wcf: _Any,
    wco: _Any,
    b: _Any,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
    name: str | None = None,
) -> _LSTMSteps:
    """An LSTM over a sequence whose time comes first."""

def BlockLSTMV2(
    *,
    seq_len_max: _Any,
    x: _Any,
    cs_prev: _Any,
    h_prev: _Any,
    w: _Any,
    wci: _Any,
    wcf: _Any,
    wco: _Any,
    b: _Any,
    cell_clip: float = 0,
    use_peephole: bool = False,
    name: str | None = None,
) -> _LSTMSteps:
    """BlockLSTM, with the gates in Keras's order."""

def BroadcastArgs(*, s0: _Any, s1: _Any, name: str | None = None) -> _Any:
    """The shape that two shapes broadcast to."""

def BroadcastGradientArgs(*, s0: _Any, s1: _Any, name: str | None = None) -> _ReducedAxes:
    """For each of two shapes that were broadcast, the axes to sum its gradient over."""

def BroadcastTo(*, input: _Any, shape: _Any, name: str | None = None) -> _Any:
    """Repeat the input along new axes and those of size 1."""

def Bucketize(*, input: _Any, boundaries: _Any, name: str | None = None) -> _Any:
    """How many of the boundaries each value reaches."""

def Cast(*, x: _Any, DstT: _Any, Truncate: bool = False, name: str | None = None) -> _Any:
    """x as another dtype. A float becomes an integer by rounding toward zero."""

def Ceil(*, x: _Any, name: str | None = None) -> _Any:
    """x, rounded up."""

def CheckNumerics(*, tensor: _Any, message: str, name: str | None = None) -> _Any:
    """The input, unchanged. It is refused if it holds a NaN or an infinity."""

def Cholesky(*, input: _Any, name: str | None = None) -> _Any:
    """The lower triangle L for which `L @ adjoint(L)` is the input. NaNs, if that is not positive definite."""

def ClipByValue(*, t: _Any, clip_value_min: _Any, clip_value_max: _Any, name: str | None = None) -> _Any:
    """Keep t between two bounds, each a scalar or of its shape."""

def CombinedNonMaxSuppression(
    *,
    boxes: _Any,
    scores: _Any,
    max_output_size_per_class: _Any,
    max_total_size: _Any,
    iou_threshold: _Any,
    score_threshold: _Any,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
    name: str | None = None,
) -> _Detections:
    """Non-max suppression within each class of each image, and then the best boxes of all classes."""

def Complex(*, real: _Any, imag: _Any, Tout: _Any = "complex64", name: str | None = None) -> _Any:
    """Complex numbers from their parts."""

def ComplexAbs(*, x: _Any, Tout: _Any = "float32", name: str | None = None) -> _Any:
    """The magnitude."""

def Concat(*, concat_dim: _Any, values: _Any, name: str | None = None) -> _Any:
    """ConcatV2, with the axis first."""

def ConcatOffset(*, concat_dim: _Any, shape: _Any, name: str | None = None) -> list[_Any]:
    """Where tensors of these shapes start in their concatenation."""

def ConcatV2(*, values: _Any, axis: _Any, name: str | None = None) -> _Any:
    """Join tensors along an axis."""

def Conj(*, input: _Any, name: str | None = None) -> _Any:
    """The complex conjugate."""

def ConjugateTranspose(*, x: _Any, perm: _Any, name: str | None = None) -> _Any:
    """The complex conjugate of Transpose."""

def Conv(
    *,
    input: _Any,
    filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["CHANNELS_FIRST", "CHANNELS_LAST"] = "CHANNELS_LAST",
    dilations: Sequence[int] = [],
    batch_dims: int = 1,
    groups: int = 1,
    name: str | None = None,
) -> _Any:
    """Conv2D or Conv3D, as the filter's rank says, with any number of batch axes."""

def Conv2D(
    *,
    input: _Any,
    filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """A 2-D convolution with an HWIO filter. A filter with fewer channels than the input makes groups."""

def Conv2DBackpropFilter(
    *,
    input: _Any,
    filter_sizes: _Any,
    out_backprop: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """The gradient of Conv2D with respect to its filter."""

def Conv2DBackpropInput(
    *,
    input_sizes: _Any,
    filter: _Any,
    out_backprop: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    use_cudnn_on_gpu: bool = True,
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """The gradient of Conv2D with respect to its input. `input_sizes` may be just the height and width."""

def Conv3D(
    *,
    input: _Any,
    filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """A 3-D convolution with a DHWIO filter. A filter with fewer channels than the input makes groups."""

def Conv3DBackpropFilterV2(
    *,
    input: _Any,
    filter_sizes: _Any,
    out_backprop: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """The gradient of Conv3D with respect to its filter."""

def Conv3DBackpropInputV2(
    *,
    input_sizes: _Any,
    filter: _Any,
    out_backprop: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """The gradient of Conv3D with respect to its input."""

def Cos(*, x: _Any, name: str | None = None) -> _Any:
    """The cosine."""

def Cosh(*, x: _Any, name: str | None = None) -> _Any:
    """The hyperbolic cosine."""

def CropAndResize(
    *,
    image: _Any,
    boxes: _Any,
    box_ind: _Any,
    crop_size: _Any,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0,
    name: str | None = None,
) -> _Any:
    """Each box of the image that `box_ind` names, resized. A box's corners are fractions of the image."""

def Cross(*, a: _Any, b: _Any, name: str | None = None) -> _Any:
    """The cross products of vectors that lie along the last axis."""

def Cumprod(*, x: _Any, axis: _Any, exclusive: bool = False, reverse: bool = False, name: str | None = None) -> _Any:
    """The running product along an axis."""

def Cumsum(*, x: _Any, axis: _Any, exclusive: bool = False, reverse: bool = False, name: str | None = None) -> _Any:
    """The running sum along an axis."""

def DenseBincount(
    *, input: _Any, size: _Any, weights: _Any, binary_output: bool = False, name: str | None = None
) -> _Any:
    """Bincount of a vector, or of each row of a matrix. `binary_output` tells only whether a number occurs."""

def DepthToSpace(
    *, input: _Any, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None
) -> _Any:
    """Undo SpaceToDepth."""

def DepthwiseConv2dNative(
    *,
    input: _Any,
    filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """Convolve each channel on its own, with a filter [height, width, channels, multiplier]."""

def DepthwiseConv2dNativeBackpropFilter(
    *,
    input: _Any,
    filter_sizes: _Any,
    out_backprop: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """The gradient of DepthwiseConv2dNative with respect to its filter."""

def DepthwiseConv2dNativeBackpropInput(
    *,
    input_sizes: _Any,
    filter: _Any,
    out_backprop: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Any:
    """The gradient of DepthwiseConv2dNative with respect to its input."""

def Dequantize(
    *,
    input: _Any,
    min_range: _Any,
    max_range: _Any,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: _Any = "float32",
    name: str | None = None,
) -> _Any:
    """Quantized values to the floats that they stand for."""

def Diag(*, diagonal: _Any, name: str | None = None) -> _Any:
    """A tensor of twice the rank, which is zero unless both halves of an index are equal."""

def DiagPart(*, input: _Any, name: str | None = None) -> _Any:
    """Undo Diag."""

def Digamma(*, x: _Any, name: str | None = None) -> _Any:
    """The derivative of Lgamma."""

def Dilation2D(
    *,
    input: _Any,
    filter: _Any,
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Any:
    """Grey-scale dilation: the largest sum of a pixel and its tap. Padding and NaNs are never the largest."""

def Div(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x / y. For integers it is rounded toward zero."""

def DivNoNan(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x / y, or 0 where y is 0."""

def DynamicStitch(*, indices: _Any, data: _Any, name: str | None = None) -> _Any:
    """Row `indices[m][i]` of the result is `data[m][i]`. Later ones win, and rows that none names are zeros."""

def Einsum(*, inputs: _Any, equation: str, name: str | None = None) -> _Any:
    """Products, sums and transposes of one or two tensors, as in `bij,bjk->bik`."""

def Elu(*, features: _Any, name: str | None = None) -> _Any:
    """exp(features) - 1 below zero, and features above."""

def EluGrad(*, gradients: _Any, outputs: _Any, name: str | None = None) -> _Any:
    """The gradient of Elu."""

def EnsureShape(*, input: _Any, shape: _Any, name: str | None = None) -> _Any:
    """The input, which must fit a shape in which None is any size."""

def Equal(*, x: _Any, y: _Any, incompatible_shape_error: bool = True, name: str | None = None) -> _Any:
    """x == y."""

def Erf(*, x: _Any, name: str | None = None) -> _Any:
    """The error function."""

def Erfc(*, x: _Any, name: str | None = None) -> _Any:
    """1 - erf(x), precise for large x."""

def EuclideanNorm(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """The root of the sum of squares over some axes."""

def Exp(*, x: _Any, name: str | None = None) -> _Any:
    """e to the power of x."""

def ExpandDims(*, input: _Any, axis: _Any, name: str | None = None) -> _Any:
    """Insert an axis of size 1."""

def Expm1(*, x: _Any, name: str | None = None) -> _Any:
    """exp(x) - 1, precise near zero."""

def ExtractImagePatches(
    *,
    images: _Any,
    ksizes: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Any:
    """The pixels under each window of NHWC images, row by row, as the channels of one pixel."""

def ExtractVolumePatches(
    *,
    input: _Any,
    ksizes: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Any:
    """ExtractImagePatches on NDHWC volumes."""

def FFT(*, input: _Any, name: str | None = None) -> _Any:
    """The discrete Fourier transform over the last axis."""

def FFT2D(*, input: _Any, name: str | None = None) -> _Any:
    """The discrete Fourier transform over the last two axes."""

def FFT3D(*, input: _Any, name: str | None = None) -> _Any:
    """The discrete Fourier transform over the last three axes."""

def FakeQuantWithMinMaxArgs(
    *,
    inputs: _Any,
    min: float = -6.0,
    max: float = 6.0,
    num_bits: int = 8,
    narrow_range: bool = False,
    name: str | None = None,
) -> _Any:
    """Round to one of 2^num_bits values, in a range that is moved so that 0 is one of them."""

def FakeQuantWithMinMaxVars(
    *, inputs: _Any, min: _Any, max: _Any, num_bits: int = 8, narrow_range: bool = False, name: str | None = None
) -> _Any:
    """FakeQuantWithMinMaxArgs, with the range as tensors."""

def FakeQuantWithMinMaxVarsPerChannel(
    *, inputs: _Any, min: _Any, max: _Any, num_bits: int = 8, narrow_range: bool = False, name: str | None = None
) -> _Any:
    """FakeQuantWithMinMaxVars, with a range for each place on the last axis."""

def Fill(*, dims: _Any, value: _Any, name: str | None = None) -> _Any:
    """One value throughout."""

def Floor(*, x: _Any, name: str | None = None) -> _Any:
    """x, rounded down."""

def FloorDiv(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x / y, rounded down."""

def FloorMod(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The remainder of FloorDiv, which has the sign of y."""

def FusedBatchNorm(
    *,
    x: _Any,
    scale: _Any,
    offset: _Any,
    mean: _Any,
    variance: _Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNorm:
    """FusedBatchNormV2 for float32."""

def FusedBatchNormGrad(
    *,
    y_backprop: _Any,
    x: _Any,
    scale: _Any,
    reserve_space_1: _Any,
    reserve_space_2: _Any,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormGradients:
    """The gradients of FusedBatchNorm."""

def FusedBatchNormGradV2(
    *,
    y_backprop: _Any,
    x: _Any,
    scale: _Any,
    reserve_space_1: _Any,
    reserve_space_2: _Any,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormGradients:
    """The gradients of FusedBatchNormV2."""

def FusedBatchNormGradV3(
    *,
    y_backprop: _Any,
    x: _Any,
    scale: _Any,
    reserve_space_1: _Any,
    reserve_space_2: _Any,
    reserve_space_3: _Any,
    epsilon: float = 0.0001,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormGradientsV3:
    """The gradients of FusedBatchNormV3. The first two reserves are the mean and variance that it used."""

def FusedBatchNormV2(
    *,
    x: _Any,
    scale: _Any,
    offset: _Any,
    mean: _Any,
    variance: _Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNorm:
    """FusedBatchNormV3 on images, without its last result."""

def FusedBatchNormV3(
    *,
    x: _Any,
    scale: _Any,
    offset: _Any,
    mean: _Any,
    variance: _Any,
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    data_format: Literal["NHWC", "NCHW", "NDHWC", "NCDHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormV3:
    """Normalize each channel by the given statistics or, in training, by the batch's, and update them."""

def FusedPadConv2D(
    *,
    input: _Any,
    paddings: _Any,
    filter: _Any,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Any:
    """MirrorPad, then Conv2D on NHWC images."""

def FusedResizeAndPadConv2D(
    *,
    input: _Any,
    size: _Any,
    paddings: _Any,
    filter: _Any,
    mode: Literal["REFLECT", "SYMMETRIC"],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    resize_align_corners: bool = False,
    name: str | None = None,
) -> _Any:
    """A bilinear resize to `size`, MirrorPad, then Conv2D on NHWC images."""

def GRUBlockCell(
    *, x: _Any, h_prev: _Any, w_ru: _Any, w_c: _Any, b_ru: _Any, b_c: _Any, name: str | None = None
) -> _GRUStep:
    """One step of a gated recurrent unit."""

def Gather(*, params: _Any, indices: _Any, validate_indices: bool = True, name: str | None = None) -> _Any:
    """GatherV2 along the first axis."""

def GatherNd(
    *,
    params: _Any,
    indices: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """The slices that the vectors along the last axis of `indices` name."""

def GatherV2(*, params: _Any, indices: _Any, axis: _Any, batch_dims: int = 0, name: str | None = None) -> _Any:
    """The slices at `indices` along an axis. The first `batch_dims` axes of both run together."""

def Greater(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x > y."""

def GreaterEqual(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x >= y."""

def HistogramFixedWidth(
    *, values: _Any, value_range: _Any, nbins: _Any, dtype: _Any = "int32", name: str | None = None
) -> _Any:
    """How many values lie in each of `nbins` equal parts of a range. Those outside count for the nearest."""

def IFFT(*, input: _Any, name: str | None = None) -> _Any:
    """The inverse of FFT."""

def IFFT2D(*, input: _Any, name: str | None = None) -> _Any:
    """The inverse of FFT2D."""

def IFFT3D(*, input: _Any, name: str | None = None) -> _Any:
    """The inverse of FFT3D."""

def IRFFT(*, input: _Any, fft_length: _Any, Treal: _Any = "float32", name: str | None = None) -> _Any:
    """The inverse of RFFT."""

def IRFFT2D(*, input: _Any, fft_length: _Any, Treal: _Any = "float32", name: str | None = None) -> _Any:
    """The inverse of RFFT2D."""

def IRFFT3D(*, input: _Any, fft_length: _Any, Treal: _Any = "float32", name: str | None = None) -> _Any:
    """The inverse of RFFT3D."""

def Identity(*, input: _Any, name: str | None = None) -> _Any:
    """The input, unchanged."""

def Imag(*, input: _Any, Tout: _Any = "float32", name: str | None = None) -> _Any:
    """The imaginary part."""

def InTopK(*, predictions: _Any, targets: _Any, k: int, name: str | None = None) -> _Any:
    """InTopKV2, with k as an attribute."""

def InTopKV2(*, predictions: _Any, targets: _Any, k: _Any, name: str | None = None) -> _Any:
    """Whether fewer than k classes score above each row's target. False for a row that is not finite."""

def Inv(*, x: _Any, name: str | None = None) -> _Any:
    """Reciprocal, under its earlier name."""

def InvGrad(*, y: _Any, dy: _Any, name: str | None = None) -> _Any:
    """The gradient of Inv."""

def Invert(*, x: _Any, name: str | None = None) -> _Any:
    """Flip every bit."""

def InvertPermutation(*, x: _Any, name: str | None = None) -> _Any:
    """The place of each number in x."""

def IsFinite(*, x: _Any, name: str | None = None) -> _Any:
    """Whether x is a finite number."""

def IsInf(*, x: _Any, name: str | None = None) -> _Any:
    """Whether x is infinite."""

def IsNan(*, x: _Any, name: str | None = None) -> _Any:
    """Whether x is NaN."""

def L2Loss(*, t: _Any, name: str | None = None) -> _Any:
    """Half the sum of squares."""

def LRN(
    *,
    input: _Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    name: str | None = None,
) -> _Any:
    """input / (bias + alpha * s) ** beta, where s sums the squares of the channels within `depth_radius`."""

def LRNGrad(
    *,
    input_grads: _Any,
    input_image: _Any,
    output_image: _Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    name: str | None = None,
) -> _Any:
    """The gradient of LRN."""

def LSTMBlockCell(
    *,
    x: _Any,
    cs_prev: _Any,
    h_prev: _Any,
    w: _Any,
    wci: _Any,
    wcf: _Any,
    wco: _Any,
    b: _Any,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
    name: str | None = None,
) -> _LSTMSteps:
    """One step of BlockLSTM."""

def LeakyRelu(*, features: _Any, alpha: float = 0.2, name: str | None = None) -> _Any:
    """features above zero, and alpha times features elsewhere."""

def LeakyReluGrad(*, gradients: _Any, features: _Any, alpha: float = 0.2, name: str | None = None) -> _Any:
    """The gradient of LeakyRelu."""

def LeftShift(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x << y, with y kept within the width of x."""

def Less(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x < y."""

def LessEqual(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x <= y."""

def Lgamma(*, x: _Any, name: str | None = None) -> _Any:
    """The logarithm of the gamma function's magnitude."""

def LinSpace(*, start: _Any, stop: _Any, num: _Any, name: str | None = None) -> _Any:
    """`num` evenly spaced values, from start to stop."""

def ListDiff(*, x: _Any, y: _Any, out_idx: _Any = "int32", name: str | None = None) -> _Difference:
    """The numbers of x that y lacks, and their places."""

def Log(*, x: _Any, name: str | None = None) -> _Any:
    """The natural logarithm."""

def Log1p(*, x: _Any, name: str | None = None) -> _Any:
    """log(1 + x), precise near zero."""

def LogMatrixDeterminant(*, input: _Any, name: str | None = None) -> _LogDeterminant:
    """The sign of each determinant, and the logarithm of its magnitude."""

def LogSoftmax(*, logits: _Any, name: str | None = None) -> _Any:
    """The logarithm of Softmax."""

def LogicalAnd(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x and y."""

def LogicalNot(*, x: _Any, name: str | None = None) -> _Any:
    """Not x."""

def LogicalOr(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x or y."""

def MatMul(
    *,
    a: _Any,
    b: _Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    grad_a: bool = False,
    grad_b: bool = False,
    name: str | None = None,
) -> _Any:
    """The product of two matrices."""

def MatrixBandPart(*, input: _Any, num_lower: _Any, num_upper: _Any, name: str | None = None) -> _Any:
    """Zeros beyond so many diagonals below and above the main one. A negative number keeps them all."""

def MatrixDeterminant(*, input: _Any, name: str | None = None) -> _Any:
    """The determinant of each matrix."""

def MatrixDiag(*, diagonal: _Any, name: str | None = None) -> _Any:
    """Square matrices with these main diagonals, and zeros elsewhere."""

def MatrixDiagPart(*, input: _Any, name: str | None = None) -> _Any:
    """The main diagonal of each matrix."""

def MatrixDiagPartV2(*, input: _Any, k: _Any, padding_value: _Any, name: str | None = None) -> _Any:
    """MatrixDiagPartV3, aligned LEFT_LEFT."""

def MatrixDiagPartV3(
    *,
    input: _Any,
    k: _Any,
    padding_value: _Any,
    align: Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"] = "RIGHT_LEFT",
    name: str | None = None,
) -> _Any:
    """Some diagonals of each matrix. The shorter ones are filled up with `padding_value`."""

def MatrixDiagV2(
    *, diagonal: _Any, k: _Any, num_rows: _Any, num_cols: _Any, padding_value: _Any, name: str | None = None
) -> _Any:
    """MatrixDiagV3, aligned LEFT_LEFT."""

def MatrixDiagV3(
    *,
    diagonal: _Any,
    k: _Any,
    num_rows: _Any,
    num_cols: _Any,
    padding_value: _Any,
    align: Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"] = "RIGHT_LEFT",
    name: str | None = None,
) -> _Any:
    """Matrices with these diagonals, and `padding_value` elsewhere. A size of -1 is as small as can be."""

def MatrixInverse(*, input: _Any, adjoint: bool = False, name: str | None = None) -> _Any:
    """The inverse of each matrix, or of its conjugate transpose."""

def MatrixSetDiag(*, input: _Any, diagonal: _Any, name: str | None = None) -> _Any:
    """A copy, with the main diagonal of each matrix replaced."""

def MatrixSetDiagV2(*, input: _Any, diagonal: _Any, k: _Any, name: str | None = None) -> _Any:
    """MatrixSetDiagV3, aligned LEFT_LEFT."""

def MatrixSetDiagV3(
    *,
    input: _Any,
    diagonal: _Any,
    k: _Any,
    align: Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"] = "RIGHT_LEFT",
    name: str | None = None,
) -> _Any:
    """A copy, with some diagonals of each matrix replaced."""

def MatrixSolve(*, matrix: _Any, rhs: _Any, adjoint: bool = False, name: str | None = None) -> _Any:
    """The x for which `matrix @ x` is `rhs`."""

def MatrixTriangularSolve(
    *, matrix: _Any, rhs: _Any, lower: bool = True, adjoint: bool = False, name: str | None = None
) -> _Any:
    """MatrixSolve, which reads only one triangle of each matrix. The batches broadcast."""

def Max(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """The largest value over some axes, or NaN if there is one."""

def MaxPool(
    *,
    input: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> _Any:
    """The largest value under each window, across pixels or across channels. Padding is never the largest."""

def MaxPool3D(
    *,
    input: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> _Any:
    """MaxPool on volumes."""

def MaxPool3DGrad(
    *,
    orig_input: _Any,
    orig_output: _Any,
    grad: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    name: str | None = None,
) -> _Any:
    """The gradient of MaxPool3D. Among equal maxima, the first in row-major order gets it all."""

def MaxPoolGrad(
    *,
    orig_input: _Any,
    orig_output: _Any,
    grad: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> _Any:
    """The gradient of MaxPool. Among equal maxima, the first in row-major order gets it all."""

def MaxPoolGradV2(
    *,
    orig_input: _Any,
    orig_output: _Any,
    grad: _Any,
    ksize: _Any,
    strides: _Any,
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> _Any:
    """MaxPoolGrad, with the window and strides as inputs."""

def MaxPoolV2(
    *,
    input: _Any,
    ksize: _Any,
    strides: _Any,
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    name: str | None = None,
) -> _Any:
    """MaxPool, with the window and strides as inputs."""

def MaxPoolWithArgmax(
    *,
    input: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    Targmax: _Any = "int64",
    include_batch_in_index: bool = False,
    name: str | None = None,
) -> _Maxima:
    """MaxPool on NHWC images, and the flat index of each window's first maximum."""

def Maximum(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The larger of x and y, or NaN if either is."""

def Mean(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """The mean over some axes. For integers it is rounded toward zero."""

def Mfcc(
    *,
    spectrogram: _Any,
    sample_rate: _Any,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
    name: str | None = None,
) -> _Any:
    """The mel-frequency cepstral coefficients of squared magnitudes, as AudioSpectrogram gives them."""

def Min(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """The smallest value over some axes, or NaN if there is one."""

def Minimum(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The smaller of x and y, or NaN if either is."""

def MirrorPad(*, input: _Any, paddings: _Any, mode: Literal["REFLECT", "SYMMETRIC"], name: str | None = None) -> _Any:
    """Pad with mirror images. SYMMETRIC repeats the edge element, and REFLECT does not."""

def MirrorPadGrad(
    *, input: _Any, paddings: _Any, mode: Literal["REFLECT", "SYMMETRIC"], name: str | None = None
) -> _Any:
    """The gradient of MirrorPad: the borders are folded back and added."""

def Mod(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The remainder of TruncateDiv, which has the sign of x."""

def Mul(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x times y."""

def MulNoNan(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x times y, or 0 where y is 0."""

def Neg(*, x: _Any, name: str | None = None) -> _Any:
    """-x."""

def NonMaxSuppressionV4(
    *,
    boxes: _Any,
    scores: _Any,
    max_output_size: _Any,
    iou_threshold: _Any,
    score_threshold: _Any,
    pad_to_max_output_size: bool = False,
    name: str | None = None,
) -> _Selection:
    """The best boxes that overlap no better one by much, and how many there are."""

def NonMaxSuppressionV5(
    *,
    boxes: _Any,
    scores: _Any,
    max_output_size: _Any,
    iou_threshold: _Any,
    score_threshold: _Any,
    soft_nms_sigma: _Any,
    pad_to_max_output_size: bool = False,
    name: str | None = None,
) -> _ScoredSelection:
    """NonMaxSuppressionV4 with the scores, which overlaps lower if `soft_nms_sigma` is positive."""

def NotEqual(*, x: _Any, y: _Any, incompatible_shape_error: bool = True, name: str | None = None) -> _Any:
    """x != y."""

def NthElement(*, input: _Any, n: _Any, reverse: bool = False, name: str | None = None) -> _Any:
    """The value that sorting the last axis would put at place n."""

def OneHot(
    *, indices: _Any, depth: _Any, on_value: _Any, off_value: _Any, axis: int = -1, name: str | None = None
) -> _Any:
    """A new axis of size `depth`, with `on_value` at each index and `off_value` elsewhere."""

def OnesLike(*, x: _Any, name: str | None = None) -> _Any:
    """Ones, in the shape and dtype of x."""

def Pack(*, values: _Any, axis: int = 0, name: str | None = None) -> _Any:
    """Stack tensors of one shape along a new axis."""

def Pad(*, input: _Any, paddings: _Any, name: str | None = None) -> _Any:
    """Pad each axis with zeros."""

def PadV2(*, input: _Any, paddings: _Any, constant_values: _Any, name: str | None = None) -> _Any:
    """Pad each axis with one value."""

def Pow(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x to the power of y."""

def PreventGradient(*, input: _Any, message: str = "", name: str | None = None) -> _Any:
    """The input, unchanged."""

def Prod(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """The product over some axes."""

def QuantizeAndDequantizeV2(
    *,
    input: _Any,
    input_min: _Any,
    input_max: _Any,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> _Any:
    """Round to multiples of a step, such that `num_bits` cover the given range, or else the input's own."""

def QuantizeAndDequantizeV3(
    *,
    input: _Any,
    input_min: _Any,
    input_max: _Any,
    num_bits: _Any,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> _Any:
    """QuantizeAndDequantizeV2, with `num_bits` as a tensor."""

def QuantizeAndDequantizeV4(
    *,
    input: _Any,
    input_min: _Any,
    input_max: _Any,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
    name: str | None = None,
) -> _Any:
    """QuantizeAndDequantizeV2 with another gradient."""

def QuantizeDownAndShrinkRange(
    *, input: _Any, input_min: _Any, input_max: _Any, out_type: _Any, name: str | None = None
) -> _Requantized:
    """Requantize to the RequantizationRange."""

def QuantizeV2(
    *,
    input: _Any,
    min_range: _Any,
    max_range: _Any,
    T: _Any,
    mode: Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"] = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
    name: str | None = None,
) -> _Requantized:
    """Floats to quantized values of type `T`, with the range that they stand for."""

def QuantizedAdd(
    *,
    x: _Any,
    y: _Any,
    min_x: _Any,
    max_x: _Any,
    min_y: _Any,
    max_y: _Any,
    Toutput: _Any = "int32",
    name: str | None = None,
) -> _Combined:
    """x + y as qint32, broadcast as in NumPy, in a range 2^14 times the larger of theirs."""

def QuantizedAvgPool(
    *,
    input: _Any,
    min_input: _Any,
    max_input: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Quantized:
    """AvgPool on quantized values, rounding quint8 down and qint8 to the nearest. The range passes through."""

def QuantizedBiasAdd(
    *,
    input: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_bias: _Any,
    max_bias: _Any,
    out_type: _Any,
    name: str | None = None,
) -> _Biased:
    """Add a quantized value to each channel. Gives qint32, in a range 2^17 times the larger of the two."""

def QuantizedConcat(
    *, concat_dim: _Any, values: _Any, input_mins: _Any, input_maxes: _Any, name: str | None = None
) -> _Requantized:
    """Join quantized values along an axis, in a range that holds 0 and all of theirs, and for qint32 is symmetric."""

def QuantizedConv2D(
    *,
    input: _Any,
    filter: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """A convolution of values less their zero points, as qint32. A qint8 filter gives oneDNN's form, which has none."""

def QuantizedConv2DAndRelu(
    *,
    input: _Any,
    filter: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then ReLU. Gives qint32."""

def QuantizedConv2DAndReluAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then ReLU. Gives quantized values in the frozen range."""

def QuantizedConv2DAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution. Gives quantized values in the frozen range."""

def QuantizedConv2DPerChannel(
    *,
    input: _Any,
    filter: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution. Gives qint32."""

def QuantizedConv2DWithBias(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias. Gives qint32."""

def QuantizedConv2DWithBiasAndRelu(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, ReLU. Gives qint32."""

def QuantizedConv2DWithBiasAndReluAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, ReLU. Gives quantized values in the frozen range."""

def QuantizedConv2DWithBiasAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias. Gives quantized values in the frozen range."""

def QuantizedConv2DWithBiasSignedSumAndReluAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    summand: _Any,
    min_summand: _Any,
    max_summand: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives quantized values in the frozen range, up to 127."""

def QuantizedConv2DWithBiasSumAndRelu(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    summand: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives qint32."""

def QuantizedConv2DWithBiasSumAndReluAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    summand: _Any,
    min_summand: _Any,
    max_summand: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 convolution, then a bias, a summand, ReLU. Gives quantized values in the frozen range."""

def QuantizedDepthwiseConv2D(
    *,
    input: _Any,
    filter: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution. Gives qint32."""

def QuantizedDepthwiseConv2DWithBias(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution, then a bias. Gives qint32."""

def QuantizedDepthwiseConv2DWithBiasAndRelu(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "int32",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution, then a bias, ReLU. Gives qint32."""

def QuantizedDepthwiseConv2DWithBiasAndReluAndRequantize(
    *,
    input: _Any,
    filter: _Any,
    bias: _Any,
    min_input: _Any,
    max_input: _Any,
    min_filter: _Any,
    max_filter: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    out_type: _Any = "uint8",
    dilations: Sequence[int] = [1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    name: str | None = None,
) -> _Quantized:
    """An int8 depthwise convolution, then a bias, ReLU. Gives quantized values in the frozen range."""

def QuantizedMatMul(
    *,
    a: _Any,
    b: _Any,
    min_a: _Any,
    max_a: _Any,
    min_b: _Any,
    max_b: _Any,
    Toutput: _Any = "int32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    Tactivation: _Any = "uint8",
    name: str | None = None,
) -> _QuantizedProduct:
    """The product of two matrices of quantized values less their zero points, as qint32."""

def QuantizedMatMulWithBias(
    *,
    a: _Any,
    b: _Any,
    bias: _Any,
    min_a: _Any,
    max_a: _Any,
    min_b: _Any,
    max_b: _Any,
    Toutput: _Any = "int32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias. Gives qint32."""

def QuantizedMatMulWithBiasAndDequantize(
    *,
    a: _Any,
    b: _Any,
    bias: _Any,
    min_a: _Any,
    max_a: _Any,
    min_b: _Any,
    max_b: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    Toutput: _Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _Any:
    """An int8 matmul, then a bias. Gives floats."""

def QuantizedMatMulWithBiasAndRelu(
    *,
    a: _Any,
    b: _Any,
    bias: _Any,
    min_a: _Any,
    max_a: _Any,
    min_b: _Any,
    max_b: _Any,
    Toutput: _Any = "int32",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias, ReLU. Gives qint32."""

def QuantizedMatMulWithBiasAndReluAndRequantize(
    *,
    a: _Any,
    b: _Any,
    bias: _Any,
    min_a: _Any,
    max_a: _Any,
    min_b: _Any,
    max_b: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    Toutput: _Any = "uint8",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias, ReLU. Gives quantized values in the frozen range."""

def QuantizedMatMulWithBiasAndRequantize(
    *,
    a: _Any,
    b: _Any,
    bias: _Any,
    min_a: _Any,
    max_a: _Any,
    min_b: _Any,
    max_b: _Any,
    min_freezed_output: _Any,
    max_freezed_output: _Any,
    Toutput: _Any = "uint8",
    transpose_a: bool = False,
    transpose_b: bool = False,
    input_quant_mode: Literal["MIN_FIRST", "SCALED"] = "MIN_FIRST",
    name: str | None = None,
) -> _QuantizedProduct:
    """An int8 matmul, then a bias. Gives quantized values in the frozen range."""

def QuantizedMaxPool(
    *,
    input: _Any,
    min_input: _Any,
    max_input: _Any,
    ksize: Sequence[int],
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    name: str | None = None,
) -> _Quantized:
    """MaxPool on quantized values. The range passes through."""

def QuantizedMul(
    *,
    x: _Any,
    y: _Any,
    min_x: _Any,
    max_x: _Any,
    min_y: _Any,
    max_y: _Any,
    Toutput: _Any = "int32",
    name: str | None = None,
) -> _Combined:
    """x * y as qint32, broadcast as in NumPy."""

def QuantizedRelu(
    *, features: _Any, min_features: _Any, max_features: _Any, out_type: _Any = "uint8", name: str | None = None
) -> _Activations:
    """Raise quantized values to that of 0. The range passes through."""

def QuantizedRelu6(
    *, features: _Any, min_features: _Any, max_features: _Any, out_type: _Any = "uint8", name: str | None = None
) -> _Activations:
    """Keep quantized values between those of 0 and 6. The range passes through."""

def QuantizedReshape(
    *, tensor: _Any, shape: _Any, input_min: _Any, input_max: _Any, name: str | None = None
) -> _Requantized:
    """Reshape. The range passes through."""

def QuantizedResizeBilinear(
    *,
    images: _Any,
    size: _Any,
    min: _Any,
    max: _Any,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    name: str | None = None,
) -> _Resized:
    """ResizeBilinear on quantized values, in TensorFlow's fixed point. The range passes through."""

def RFFT(*, input: _Any, fft_length: _Any, Tcomplex: _Any = "complex64", name: str | None = None) -> _Any:
    """FFT of real values cropped to `fft_length`, without the mirrored half."""

def RFFT2D(*, input: _Any, fft_length: _Any, Tcomplex: _Any = "complex64", name: str | None = None) -> _Any:
    """FFT2D of real values cropped to `fft_length`, without the mirrored half."""

def RFFT3D(*, input: _Any, fft_length: _Any, Tcomplex: _Any = "complex64", name: str | None = None) -> _Any:
    """FFT3D of real values cropped to `fft_length`, without the mirrored half."""

def Range(*, start: _Any, limit: _Any, delta: _Any, name: str | None = None) -> _Any:
    """From start up to limit, which is left out, in steps of delta."""

def Rank(*, input: _Any, name: str | None = None) -> _Any:
    """The number of axes."""

def Real(*, input: _Any, Tout: _Any = "float32", name: str | None = None) -> _Any:
    """The real part."""

def RealDiv(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x / y."""

def Reciprocal(*, x: _Any, name: str | None = None) -> _Any:
    """1 / x."""

def ReciprocalGrad(*, y: _Any, dy: _Any, name: str | None = None) -> _Any:
    """The gradient of Reciprocal."""

def Relu(*, features: _Any, name: str | None = None) -> _Any:
    """max(features, 0). A NaN stays a NaN."""

def Relu6(*, features: _Any, name: str | None = None) -> _Any:
    """Relu, but at most 6."""

def Relu6Grad(*, gradients: _Any, features: _Any, name: str | None = None) -> _Any:
    """The gradient of Relu6."""

def ReluGrad(*, gradients: _Any, features: _Any, name: str | None = None) -> _Any:
    """The gradient of Relu."""

def RequantizationRange(*, input: _Any, input_min: _Any, input_max: _Any, name: str | None = None) -> _OutputRange:
    """The range that the quantized values really use, from 0 or below."""

def RequantizationRangePerChannel(
    *, input: _Any, input_min: _Any, input_max: _Any, clip_value_max: float, name: str | None = None
) -> _OutputRange:
    """One range for all channels, up to `clip_value_max`: from 0 if no value is negative, and else symmetric."""

def Requantize(
    *,
    input: _Any,
    input_min: _Any,
    input_max: _Any,
    requested_output_min: _Any,
    requested_output_max: _Any,
    out_type: _Any,
    name: str | None = None,
) -> _Requantized:
    """qint32 values to bytes in the requested range."""

def RequantizePerChannel(
    *,
    input: _Any,
    input_min: _Any,
    input_max: _Any,
    requested_output_min: _Any,
    requested_output_max: _Any,
    out_type: _Any = "uint8",
    name: str | None = None,
) -> _Requantized:
    """qint32 values with a range for each channel to bytes in one range, without zero points."""

def Reshape(*, tensor: _Any, shape: _Any, name: str | None = None) -> _Any:
    """The same elements in another shape, in which one size may be -1."""

def ResizeArea(*, images: _Any, size: _Any, align_corners: bool = False, name: str | None = None) -> _Any:
    """The mean of the area that each new pixel covers. The result is float32."""

def ResizeBicubic(
    *, images: _Any, size: _Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> _Any:
    """Blend the sixteen nearest pixels. The result is float32."""

def ResizeBilinear(
    *, images: _Any, size: _Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> _Any:
    """Blend the four nearest pixels. The result is float32."""

def ResizeBilinearGrad(
    *,
    grads: _Any,
    original_image: _Any,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    name: str | None = None,
) -> _Any:
    """The gradient of ResizeBilinear. Only the shape and dtype of `original_image` count."""

def ResizeNearestNeighbor(
    *, images: _Any, size: _Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> _Any:
    """Take the nearest pixel."""

def ResizeNearestNeighborGrad(
    *, grads: _Any, size: _Any, align_corners: bool = False, half_pixel_centers: bool = False, name: str | None = None
) -> _Any:
    """The gradient of ResizeNearestNeighbor, for images of `size`."""

def ReverseSequence(
    *, input: _Any, seq_lengths: _Any, seq_dim: int, batch_dim: int = 0, name: str | None = None
) -> _Any:
    """For each entry along `batch_dim`, reverse so many leading elements along `seq_dim`."""

def ReverseV2(*, tensor: _Any, axis: _Any, name: str | None = None) -> _Any:
    """Reverse some axes."""

def RightShift(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x >> y, with y kept within the width of x."""

def Rint(*, x: _Any, name: str | None = None) -> _Any:
    """Round, for floats."""

def Roll(*, input: _Any, shift: _Any, axis: _Any, name: str | None = None) -> _Any:
    """Move elements along axes. Those that pass the end come back at the start."""

def Round(*, x: _Any, name: str | None = None) -> _Any:
    """The nearest whole number. Halves go to the even one."""

def Rsqrt(*, x: _Any, name: str | None = None) -> _Any:
    """1 / sqrt(x)."""

def RsqrtGrad(*, y: _Any, dy: _Any, name: str | None = None) -> _Any:
    """The gradient of Rsqrt."""

def ScatterNd(
    *,
    indices: _Any,
    updates: _Any,
    shape: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """Zeros, with the updates added at the index vectors."""

def SegmentMax(*, data: _Any, segment_ids: _Any, name: str | None = None) -> _Any:
    """The largest of the rows with each id. The ids are in order."""

def SegmentMean(*, data: _Any, segment_ids: _Any, name: str | None = None) -> _Any:
    """The mean of the rows with each id. The ids are in order."""

def SegmentMin(*, data: _Any, segment_ids: _Any, name: str | None = None) -> _Any:
    """The smallest of the rows with each id. The ids are in order."""

def SegmentProd(*, data: _Any, segment_ids: _Any, name: str | None = None) -> _Any:
    """The product of the rows with each id. The ids are in order."""

def SegmentSum(*, data: _Any, segment_ids: _Any, name: str | None = None) -> _Any:
    """The sum of the rows with each id. The ids are in order."""

def Select(*, condition: _Any, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x where the condition holds and y elsewhere. A vector of conditions chooses whole rows."""

def SelectV2(*, condition: _Any, t: _Any, e: _Any, name: str | None = None) -> _Any:
    """t where the condition holds and e elsewhere, broadcast as in NumPy."""

def Selu(*, features: _Any, name: str | None = None) -> _Any:
    """Elu, scaled so that a layer keeps its mean and variance."""

def SeluGrad(*, gradients: _Any, outputs: _Any, name: str | None = None) -> _Any:
    """The gradient of Selu."""

def Shape(*, input: _Any, out_type: _Any = "int32", name: str | None = None) -> _Any:
    """The sizes of the axes."""

def ShapeN(*, input: _Any, out_type: _Any = "int32", name: str | None = None) -> list[_Any]:
    """The Shape of each tensor."""

def Sigmoid(*, x: _Any, name: str | None = None) -> _Any:
    """1 / (1 + exp(-x))."""

def SigmoidGrad(*, y: _Any, dy: _Any, name: str | None = None) -> _Any:
    """The gradient of Sigmoid."""

def Sign(*, x: _Any, name: str | None = None) -> _Any:
    """-1, 0 or 1. A NaN stays a NaN."""

def Sin(*, x: _Any, name: str | None = None) -> _Any:
    """The sine."""

def Sinh(*, x: _Any, name: str | None = None) -> _Any:
    """The hyperbolic sine."""

def Size(*, input: _Any, out_type: _Any = "int32", name: str | None = None) -> _Any:
    """The number of elements."""

def Slice(*, input: _Any, begin: _Any, size: _Any, name: str | None = None) -> _Any:
    """The block that starts at `begin`. A size of -1 takes the rest of its axis."""

def Snapshot(*, input: _Any, name: str | None = None) -> _Any:
    """The input, unchanged."""

def Softmax(*, logits: _Any, name: str | None = None) -> _Any:
    """Exponentials that sum to 1 along the last axis."""

def SoftmaxCrossEntropyWithLogits(*, features: _Any, labels: _Any, name: str | None = None) -> _CrossEntropy:
    """Each row's loss against a distribution, and the gradient of that loss."""

def Softplus(*, features: _Any, name: str | None = None) -> _Any:
    """log(1 + exp(features))."""

def SoftplusGrad(*, gradients: _Any, features: _Any, name: str | None = None) -> _Any:
    """The gradient of Softplus."""

def Softsign(*, features: _Any, name: str | None = None) -> _Any:
    """features / (1 + abs(features))."""

def SoftsignGrad(*, gradients: _Any, features: _Any, name: str | None = None) -> _Any:
    """The gradient of Softsign."""

def SpaceToBatch(*, input: _Any, paddings: _Any, block_size: int, name: str | None = None) -> _Any:
    """SpaceToBatchND with square blocks, on NHWC images."""

def SpaceToBatchND(*, input: _Any, block_shape: _Any, paddings: _Any, name: str | None = None) -> _Any:
    """Pad the axes after the batch with zeros, and make a batch of each place in a block."""

def SpaceToDepth(
    *, input: _Any, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC", name: str | None = None
) -> _Any:
    """Make each square block of pixels one pixel, with all of their channels."""

def SparseSoftmaxCrossEntropyWithLogits(*, features: _Any, labels: _Any, name: str | None = None) -> _CrossEntropy:
    """Each row's loss against one class, and the gradient of that loss."""

def Split(*, axis: _Any, value: _Any, num_split: int, name: str | None = None) -> list[_Any]:
    """Cut an axis into equal parts."""

def SplitV(*, value: _Any, size_splits: _Any, axis: _Any, num_split: int, name: str | None = None) -> list[_Any]:
    """Cut an axis into parts of the given sizes, one of which may be -1."""

def Sqrt(*, x: _Any, name: str | None = None) -> _Any:
    """The square root."""

def SqrtGrad(*, y: _Any, dy: _Any, name: str | None = None) -> _Any:
    """The gradient of Sqrt."""

def Square(*, x: _Any, name: str | None = None) -> _Any:
    """x times x."""

def SquaredDifference(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """The square of the distance between x and y."""

def Squeeze(*, input: _Any, axis: Sequence[int] = [], name: str | None = None) -> _Any:
    """Drop the given axes of size 1, or all of them."""

def StatelessRandomGetKeyCounter(*, seed: _Any, name: str | None = None) -> _KeyCounter:
    """The key and the counter that a seed stands for."""

def StatelessRandomGetKeyCounterAlg(*, seed: _Any, name: str | None = None) -> _KeyCounterAlg:
    """StatelessRandomGetKeyCounter, with the number of the generator, which is always Philox."""

def StatelessRandomNormal(*, shape: _Any, seed: _Any, dtype: _Any = "float32", name: str | None = None) -> _Any:
    """Standard normal values, set by the seed."""

def StatelessRandomNormalV2(
    *, shape: _Any, key: _Any, counter: _Any, alg: _Any, dtype: _Any = "float32", name: str | None = None
) -> _Any:
    """StatelessRandomNormal, from a key and a counter."""

def StatelessRandomUniform(*, shape: _Any, seed: _Any, dtype: _Any = "float32", name: str | None = None) -> _Any:
    """Values from 0 to below 1, set by the seed."""

def StatelessRandomUniformFullInt(*, shape: _Any, seed: _Any, dtype: _Any = "uint64", name: str | None = None) -> _Any:
    """Integers of any size, set by the seed."""

def StatelessRandomUniformFullIntV2(
    *, shape: _Any, key: _Any, counter: _Any, alg: _Any, dtype: _Any = "uint64", name: str | None = None
) -> _Any:
    """StatelessRandomUniformFullInt, from a key and a counter."""

def StatelessRandomUniformInt(*, shape: _Any, seed: _Any, minval: _Any, maxval: _Any, name: str | None = None) -> _Any:
    """Integers from minval to below maxval, set by the seed."""

def StatelessRandomUniformIntV2(
    *, shape: _Any, key: _Any, counter: _Any, alg: _Any, minval: _Any, maxval: _Any, name: str | None = None
) -> _Any:
    """StatelessRandomUniformInt, from a key and a counter."""

def StatelessRandomUniformV2(
    *, shape: _Any, key: _Any, counter: _Any, alg: _Any, dtype: _Any = "float32", name: str | None = None
) -> _Any:
    """StatelessRandomUniform, from a key and a counter."""

def StatelessTruncatedNormal(*, shape: _Any, seed: _Any, dtype: _Any = "float32", name: str | None = None) -> _Any:
    """Normal values between -2 and 2."""

def StatelessTruncatedNormalV2(
    *, shape: _Any, key: _Any, counter: _Any, alg: _Any, dtype: _Any = "float32", name: str | None = None
) -> _Any:
    """StatelessTruncatedNormal, from a key and a counter."""

def StopGradient(*, input: _Any, name: str | None = None) -> _Any:
    """The input, unchanged."""

def StridedSlice(
    *,
    input: _Any,
    begin: _Any,
    end: _Any,
    strides: _Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    name: str | None = None,
) -> _Any:
    """NumPy's basic indexing. Bit i of a mask speaks of entry i of begin, end and strides."""

def StridedSliceGrad(
    *,
    shape: _Any,
    begin: _Any,
    end: _Any,
    strides: _Any,
    dy: _Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    name: str | None = None,
) -> _Any:
    """Zeros, with dy where StridedSlice would read."""

def Sub(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x - y."""

def Sum(*, input: _Any, axis: _Any, keep_dims: bool = False, name: str | None = None) -> _Any:
    """The sum over some axes."""

def Tan(*, x: _Any, name: str | None = None) -> _Any:
    """The tangent."""

def Tanh(*, x: _Any, name: str | None = None) -> _Any:
    """The hyperbolic tangent."""

def TanhGrad(*, y: _Any, dy: _Any, name: str | None = None) -> _Any:
    """The gradient of Tanh."""

def TensorScatterAdd(
    *,
    tensor: _Any,
    indices: _Any,
    updates: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """A copy, with the updates added at the index vectors."""

def TensorScatterMax(
    *,
    tensor: _Any,
    indices: _Any,
    updates: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """A copy, raised to the updates at the index vectors."""

def TensorScatterMin(
    *,
    tensor: _Any,
    indices: _Any,
    updates: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """A copy, lowered to the updates at the index vectors."""

def TensorScatterSub(
    *,
    tensor: _Any,
    indices: _Any,
    updates: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """A copy, with the updates subtracted at the index vectors."""

def TensorScatterUpdate(
    *,
    tensor: _Any,
    indices: _Any,
    updates: _Any,
    bad_indices_policy: Literal["", "DEFAULT", "ERROR", "IGNORE"] = "",
    name: str | None = None,
) -> _Any:
    """A copy, with the slices at the index vectors replaced."""

def Tile(*, input: _Any, multiples: _Any, name: str | None = None) -> _Any:
    """Repeat the whole input along each axis."""

def TopK(*, input: _Any, k: int, sorted: bool = True, name: str | None = None) -> _Top:
    """TopKV2, with k as an attribute."""

def TopKV2(*, input: _Any, k: _Any, sorted: bool = True, index_type: _Any = "int32", name: str | None = None) -> _Top:
    """The k largest values along the last axis, from the largest, and their indices. Ties keep their order."""

def Transpose(*, x: _Any, perm: _Any, name: str | None = None) -> _Any:
    """Axis i of the result is axis perm[i] of x."""

def TruncateDiv(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x / y, rounded toward zero."""

def TruncateMod(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """Mod, under its later name."""

def UniformDequantize(
    *,
    input: _Any,
    scales: _Any,
    zero_points: _Any,
    Tout: _Any,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """(input - zero point) * scale."""

def UniformQuantize(
    *,
    input: _Any,
    scales: _Any,
    zero_points: _Any,
    Tout: _Any,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """input / scale + zero point, with halves rounded up."""

def UniformQuantizedAdd(
    *,
    lhs: _Any,
    rhs: _Any,
    lhs_scales: _Any,
    lhs_zero_points: _Any,
    rhs_scales: _Any,
    rhs_zero_points: _Any,
    output_scales: _Any,
    output_zero_points: _Any,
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
) -> _Any:
    """lhs + rhs, each first brought to the output's scale. They broadcast as in NumPy."""

def UniformQuantizedClipByValue(
    *,
    operand: _Any,
    min: _Any,
    max: _Any,
    scales: _Any,
    zero_points: _Any,
    quantization_min_val: int,
    quantization_max_val: int,
    quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """Keep quantized values between `min` and `max`, which have their scales and zero points."""

def UniformQuantizedConvolution(
    *,
    lhs: _Any,
    rhs: _Any,
    lhs_scales: _Any,
    lhs_zero_points: _Any,
    rhs_scales: _Any,
    rhs_zero_points: _Any,
    output_scales: _Any,
    output_zero_points: _Any,
    Tout: _Any,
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
    dimension_numbers: _Any = b"",
    lhs_quantization_axis: int = -1,
    rhs_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """A quantized convolution of any rank and layout (by default NCHW and OIHW), as qint32 in the output's scale."""

def UniformQuantizedConvolutionHybrid(
    *,
    lhs: _Any,
    rhs: _Any,
    rhs_scales: _Any,
    rhs_zero_points: _Any,
    Tout: _Any,
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    window_strides: Sequence[int] = [],
    explicit_padding: Sequence[int] = [],
    lhs_dilation: Sequence[int] = [],
    rhs_dilation: Sequence[int] = [],
    batch_group_count: int = 1,
    feature_group_count: int = 1,
    dimension_numbers: _Any = b"",
    rhs_quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """A convolution of floats with quantized values. Each batch item is first quantized to int8 over its own range."""

def UniformQuantizedDot(
    *,
    lhs: _Any,
    rhs: _Any,
    lhs_scales: _Any,
    lhs_zero_points: _Any,
    rhs_scales: _Any,
    rhs_zero_points: _Any,
    output_scales: _Any,
    output_zero_points: _Any,
    Tout: _Any,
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
) -> _Any:
    """The product of two matrices of quantized values, as qint32 in the output's scale."""

def UniformQuantizedDotHybrid(
    *,
    lhs: _Any,
    rhs: _Any,
    rhs_scales: _Any,
    rhs_zero_points: _Any,
    Tout: _Any,
    rhs_quantization_min_val: int,
    rhs_quantization_max_val: int,
    rhs_quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """Floats times a matrix of quantized values. Each row of `lhs` is first quantized to int8 over its own range."""

def UniformRequantize(
    *,
    input: _Any,
    input_scales: _Any,
    input_zero_points: _Any,
    output_scales: _Any,
    output_zero_points: _Any,
    Tout: _Any,
    input_quantization_min_val: int,
    input_quantization_max_val: int,
    output_quantization_min_val: int,
    output_quantization_max_val: int,
    input_quantization_axis: int = -1,
    output_quantization_axis: int = -1,
    name: str | None = None,
) -> _Any:
    """Quantized values to qint8 values with other scales and zero points."""

def Unpack(*, value: _Any, num: int, axis: int = 0, name: str | None = None) -> list[_Any]:
    """The slices along an axis, without that axis."""

def UnsortedSegmentMax(*, data: _Any, segment_ids: _Any, num_segments: _Any, name: str | None = None) -> _Any:
    """The largest of the slices with each id. Negative ids are passed over."""

def UnsortedSegmentMin(*, data: _Any, segment_ids: _Any, num_segments: _Any, name: str | None = None) -> _Any:
    """The smallest of the slices with each id. Negative ids are passed over."""

def UnsortedSegmentProd(*, data: _Any, segment_ids: _Any, num_segments: _Any, name: str | None = None) -> _Any:
    """The product of the slices with each id. Negative ids are passed over."""

def UnsortedSegmentSum(*, data: _Any, segment_ids: _Any, num_segments: _Any, name: str | None = None) -> _Any:
    """The sum of the slices with each id. Negative ids are passed over."""

def Where(*, condition: _Any, name: str | None = None) -> _Any:
    """The index of each element that is not zero. How many there are fixes shapes, so the condition must be known."""

def Xdivy(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x / y, or 0 where x is 0."""

def XlaConcatND(
    *, inputs: _Any, num_concats: Sequence[int], paddings: Sequence[int] = [], name: str | None = None
) -> _Any:
    """Undo XlaSplitND: join blocks in row-major order, and drop `paddings` elements from the end of each axis."""

def XlaConv(
    *,
    lhs: _Any,
    rhs: _Any,
    window_strides: _Any,
    padding: _Any,
    lhs_dilation: _Any,
    rhs_dilation: _Any,
    feature_group_count: _Any,
    dimension_numbers: _Any,
    precision_config: _Any,
    name: str | None = None,
) -> _Any:
    """A convolution of any rank and layout, with both dilations, feature groups and padding that may crop."""

def XlaConvV2(
    *,
    lhs: _Any,
    rhs: _Any,
    window_strides: _Any,
    padding: _Any,
    lhs_dilation: _Any,
    rhs_dilation: _Any,
    feature_group_count: _Any,
    dimension_numbers: _Any,
    precision_config: _Any,
    preferred_element_type: _Any,
    batch_group_count: int = 1,
    name: str | None = None,
) -> _Any:
    """XlaConv with batch groups, and with a dtype for each operand and for the result."""

def XlaDot(*, lhs: _Any, rhs: _Any, dimension_numbers: _Any, precision_config: _Any, name: str | None = None) -> _Any:
    """A product over any axes. The result has the batch axes, then the others of `lhs`, then those of `rhs`."""

def XlaDotV2(
    *,
    lhs: _Any,
    rhs: _Any,
    dimension_numbers: _Any,
    precision_config: _Any,
    preferred_element_type: _Any,
    name: str | None = None,
) -> _Any:
    """XlaDot with a dtype for each operand and for the result."""

def XlaDynamicSlice(*, input: _Any, start_indices: _Any, size_indices: _Any, name: str | None = None) -> _Any:
    """A block of a given size. Its start may be found at run time, and is moved until the block fits."""

def XlaDynamicUpdateSlice(*, input: _Any, update: _Any, indices: _Any, name: str | None = None) -> _Any:
    """A copy with one block replaced. Its start may be found at run time, and is moved until the block fits."""

def XlaPad(
    *,
    input: _Any,
    padding_value: _Any,
    padding_low: _Any,
    padding_high: _Any,
    padding_interior: _Any,
    name: str | None = None,
) -> _Any:
    """Put `padding_value` between elements, and then before and after them. A negative edge crops."""

def XlaSplitND(
    *, input: _Any, N: int, num_splits: Sequence[int], paddings: Sequence[int] = [], name: str | None = None
) -> list[_Any]:
    """Append `paddings` zeros to each axis, and cut it into `num_splits` equal parts, in row-major order."""

def Xlog1py(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x log(1 + y), or 0 where x is 0."""

def Xlogy(*, x: _Any, y: _Any, name: str | None = None) -> _Any:
    """x log(y), or 0 where x is 0."""

def ZerosLike(*, x: _Any, name: str | None = None) -> _Any:
    """Zeros, in the shape and dtype of x."""

def _FusedBatchNormEx(
    *,
    x: _Any,
    scale: _Any,
    offset: _Any,
    mean: _Any,
    variance: _Any,
    side_input: _Any = [],
    epsilon: float = 0.0001,
    exponential_avg_factor: float = 1.0,
    activation_mode: Literal["Identity", "Relu"] = "Identity",
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    is_training: bool = True,
    name: str | None = None,
) -> _BatchNormV3:
    """FusedBatchNormV3, then the sum with a side input if there is one, and an activation."""

def _FusedConv2D(
    *,
    input: _Any,
    filter: _Any,
    args: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: Sequence[int] = [],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    filter_format: Literal["HWIO"] = "HWIO",
    dilations: Sequence[int] = [1, 1, 1, 1],
    fused_ops: _Any = [],
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    name: str | None = None,
) -> _Any:
    """Conv2D, then the steps in `fused_ops`, which take their operands from `args`."""

def _FusedConv3D(
    *,
    input: _Any,
    filter: _Any,
    args: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NDHWC", "NCDHW"] = "NDHWC",
    dilations: Sequence[int] = [1, 1, 1, 1, 1],
    padding_list: Sequence[int] = [],
    fused_ops: _Any = [],
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    name: str | None = None,
) -> _Any:
    """Conv3D, then the steps in `fused_ops`."""

def _FusedDepthwiseConv2dNative(
    *,
    input: _Any,
    filter: _Any,
    args: _Any,
    strides: Sequence[int],
    padding: Literal["SAME", "VALID"],
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
    dilations: Sequence[int] = [1, 1, 1, 1],
    fused_ops: _Any = [],
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    name: str | None = None,
) -> _Any:
    """DepthwiseConv2dNative, then the steps in `fused_ops`."""

def _FusedMatMul(
    *,
    a: _Any,
    b: _Any,
    args: _Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: _Any = [],
    epsilon: float = 0.0001,
    leakyrelu_alpha: float = 0.2,
    name: str | None = None,
) -> _Any:
    """MatMul, then the steps in `fused_ops`."""
