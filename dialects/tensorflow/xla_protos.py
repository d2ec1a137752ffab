"""The proto attributes of the XLA ops: read from their bytes, or written from something readable."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from google.protobuf.message import DecodeError

from opkiln.dialects.stablehlo.attributes import ConvDimensions, DotDimensions, Layout
from opkiln.dialects.tensorflow import protos
from opkiln.errors import InvalidTypeError, InvalidValueError, UnsupportedError, require

_PRECISIONS = ("DEFAULT", "HIGH", "HIGHEST")


@dataclass(frozen=True)
class ConvDimensionNumbers:
    """The axes of a convolution, by letter: `ConvDimensionNumbers("NHWC", "HWIO", "NHWC")`.

    N and C are an image's batch and features, I and O the kernel's input and output features. Any other letter
    is a spatial axis; strides, paddings and dilations follow the order that those have in `kernel`.
    """

    input: str
    kernel: str
    output: str

    def __post_init__(self) -> None:
        spatial = set(self.kernel) - set("IO")
        for layout, roles in ((self.input, "NC"), (self.kernel, "IO"), (self.output, "NC")):
            wanted = sorted([*spatial, *roles])
            require(sorted(layout) == wanted, f"layout {layout!r} must have each of {', '.join(wanted)} once")

    def SerializeToString(self) -> bytes:
        spatial = [letter for letter in self.kernel if letter not in "IO"]
        lhs, out = (Layout.from_roles(text, "N", "C", spatial) for text in (self.input, self.output))
        rhs = Layout.from_roles(self.kernel, "O", "I", spatial)
        fields = dict(zip(_CONV_FIELDS, (*lhs, *rhs, *out), strict=True))
        return bytes(protos.ConvolutionDimensionNumbers(**fields).SerializeToString())


@dataclass(frozen=True)
class DotDimensionNumbers:
    """The axes of a product, by letter: `DotDimensionNumbers("bij", "bjk", batch="b")`.

    A letter that both operands have is summed over, unless it is in `batch`. The result has the axes of `batch`,
    then the others of `lhs`, then those of `rhs`.
    """

    lhs: str
    rhs: str
    batch: str = ""

    def __post_init__(self) -> None:
        for letters in (self.lhs, self.rhs, self.batch):
            require(len(set(letters)) == len(letters), f"{letters!r} has a letter twice")
        require(
            set(self.batch) <= set(self.lhs) & set(self.rhs),
            f"the batch axes {self.batch!r} must be in both {self.lhs!r} and {self.rhs!r}",
        )

    def SerializeToString(self) -> bytes:
        summed = [letter for letter in self.lhs if letter in self.rhs and letter not in self.batch]
        axes = [list(map(side.index, letters)) for letters in (self.batch, summed) for side in (self.lhs, self.rhs)]
        return bytes(protos.DotDimensionNumbers(**dict(zip(_DOT_FIELDS, axes, strict=True))).SerializeToString())


@dataclass(frozen=True)
class PrecisionConfig:
    """The precision of each operand: "DEFAULT", "HIGH" or "HIGHEST"."""

    lhs: str = "DEFAULT"
    rhs: str = "DEFAULT"

    def __post_init__(self) -> None:
        for name in (self.lhs, self.rhs):
            require(name in _PRECISIONS, f"a precision is one of {', '.join(_PRECISIONS)}, got {name!r}")

    def SerializeToString(self) -> bytes:
        codes = [_PRECISIONS.index(self.lhs), _PRECISIONS.index(self.rhs)]
        return bytes(protos.PrecisionConfig(operand_precision=codes).SerializeToString())


# In the order of ConvDimensions' layouts, and of their fields.
_CONV_FIELDS = [
    *("input_batch_dimension", "input_feature_dimension", "input_spatial_dimensions"),
    *("kernel_output_feature_dimension", "kernel_input_feature_dimension", "kernel_spatial_dimensions"),
    *("output_batch_dimension", "output_feature_dimension", "output_spatial_dimensions"),
]
_DOT_FIELDS = [f"{side}_{role}_dimensions" for role in ("batch", "contracting") for side in ("lhs", "rhs")]


def read_conv_dimensions(value: Any) -> ConvDimensions:
    return _conv_dimensions(protos.ConvolutionDimensionNumbers, _serialized(value))


def read_uniform_dimensions(value: Any) -> ConvDimensions:
    """The Uniform convolutions number the same fields another way. XLA's message and our helper serve too."""
    name = type(value).__name__
    if name in ("ConvDimensionNumbers", "ConvolutionDimensionNumbers"):
        return read_conv_dimensions(value)
    return _conv_dimensions(protos.UniformQuantizedConvolutionDimensionNumbersAttr, _serialized(value))


def read_dot_dimensions(value: Any) -> DotDimensions:
    message = _parse(protos.DotDimensionNumbers, _serialized(value))
    return DotDimensions(*(tuple(getattr(message, field)) for field in _DOT_FIELDS))


def read_precision(value: Any) -> tuple[str, ...]:
    config = _parse(protos.PrecisionConfig, _serialized(value))
    codes = list(config.operand_precision)
    require(len(codes) <= 2, f"must have a precision for each of 2 operands, got {len(codes)}")
    require(all(0 <= code < len(_PRECISIONS) for code in codes), f"precisions must be 0, 1 or 2, got {codes}")
    if config.algorithm:
        raise UnsupportedError(f"asks for dot algorithm {config.algorithm}; only the default, 0, is supported")
    return tuple(_PRECISIONS[code] for code in [*codes, 0][:2]) if any(codes) else ()


@lru_cache(256)
def _conv_dimensions(kind: Any, serialized: bytes) -> ConvDimensions:
    message = _parse(kind, serialized)
    values = [getattr(message, field) for field in _CONV_FIELDS]
    return ConvDimensions(*(Layout(values[i], values[i + 1], tuple(values[i + 2])) for i in (0, 3, 6)))


def _serialized(value: Any) -> bytes:
    if hasattr(value, "SerializeToString"):
        return bytes(value.SerializeToString())
    if not isinstance(value, bytes | bytearray | str):
        raise InvalidTypeError(f"must be a serialized proto or one of opkiln's helpers for it, got {value!r}")
    return value.encode() if isinstance(value, str) else bytes(value)


def _parse(message: Any, serialized: bytes) -> Any:
    try:
        return message.FromString(serialized)
    except DecodeError:
        raise InvalidValueError(f"is not a serialized {message.DESCRIPTOR.name}: {serialized[:32]!r}") from None
