"""StableHLO's attributes survive the trip through MLIR's parser and printer."""

from hypothesis import given
from hypothesis import strategies as st
from iree.compiler import ir

from opkiln.dialects.stablehlo import attributes, program
from opkiln.dialects.stablehlo.attributes import ConvDimensions, DotDimensions, Layout

CONTEXT = program.new_context()


def layouts(rank):
    return st.permutations(range(rank)).map(lambda axes: Layout(axes[0], axes[1], tuple(axes[2:])))


def reprinted(text):
    return str(ir.Attribute.parse(text, CONTEXT))


@given(st.integers(2, 13).flatmap(lambda rank: st.builds(ConvDimensions, *[layouts(rank)] * 3)))
def test_convolution(dimensions):
    assert ConvDimensions.from_text(reprinted(dimensions.to_text())) == dimensions


@given(st.builds(DotDimensions, *[st.lists(st.integers(0, 11), max_size=3).map(tuple)] * 4))
def test_dot(dimensions):
    assert DotDimensions.from_text(reprinted(dimensions.to_text())) == dimensions


def test_known_text():
    assert ConvDimensions.channels_last(2).to_text() == "#stablehlo.conv<[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]>"
    with CONTEXT:
        assert attributes.enum_case(attributes.enum("precision", "HIGHEST")) == "HIGHEST"
