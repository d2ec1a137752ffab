"""From the --input options of a command that runs something, to arrays."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import opkiln
from opkiln.errors import InvalidValueError, blame, require, suggestion
from opkiln.signature import Array, DType, Shape, TensorSpec, as_array, format_shape, stand_in
from opkiln.tools import array_files, options

# What a model says of each input's shape and dtype.
Declared = Mapping[str, tuple[Shape | None, DType | None]]
# Stands for the name of a model's only input.
_UNNAMED = ""


def resolve(role: str, name: str, names: Iterable[str]) -> str:
    """Which of `names` is meant, with or without `:0`."""
    known = list(names)
    if (found := name if name in known else name.removesuffix(":0")) not in known:
        listed = ", ".join(known) or "none"
        raise InvalidValueError(f"there is no {role} {name!r}{suggestion(name, known)}; the {role}s are {listed}")
    return found


class Feeds:
    """Each input that was given: an array, a shape, a fixed value, or the path of an image."""

    def __init__(self, texts: Sequence[str], pixels: tuple[float, float] | None, resize: str | None) -> None:
        self.files: list[Path] = []
        self._given: dict[str, Any] = {}
        # Given as one of an archive's arrays, or else left out by the graph. The model need not take these.
        self._optional: set[str] = set()
        self._pixels, self._resize = pixels, resize
        for text in texts:
            name, _, value = (_UNNAMED, "", text) if "=" not in text or Path(text).is_file() else text.partition("=")
            for key, entry in self._parse(name, value).items():
                require(key not in self._given, f"--input gives {key or 'the unnamed input'} twice")
                self._given[key] = entry

    def _parse(self, name: str, text: str) -> Mapping[str, Any]:
        # A shell leaves the tilde in `--input=x=~/a.npy`.
        path = Path(text).expanduser() if text.startswith("~/") else Path(text)
        if name and not path.is_file():
            for value in (options.shape_of(text), options.literal_of(text)):
                if value is not None:
                    return {name: value}
        self.files.append(path)
        content = array_files.read(path)
        if not isinstance(content, dict):
            return {name: path if content is None else content}
        if len(content) == 1 and (name or "arr_0" in content):
            return {name: content.popitem()[1]}
        if not name:
            self._optional |= content.keys()
            return content
        with blame(str(path)):
            return {name: content[resolve("array", name, content)]}

    def open_graph(self, path: Path, outputs: Sequence[str], signature: str | None) -> "opkiln.Graph":
        """The graph that is fed at these inputs, with the fixed values built in."""
        fixed = {name: value for name, value in self._given.items() if isinstance(value, bool | float)}
        wishes = {name: fixed.get(name) for name in self._given if name != _UNNAMED}
        self._given = {name: value for name, value in self._given.items() if name not in fixed}
        with options.working("Reading"):
            graph = opkiln.import_graph(path, wishes, outputs, signature=signature)
        # The graph has found each of these names.
        self._optional |= wishes.keys()
        return graph

    def arrays(
        self, taker: "opkiln.Graph | opkiln.Module", *, invent: bool = False, batch: int = 1, seed: int = 0
    ) -> list[Array]:
        """One for each input, in order. With `invent`, those that have no file are random."""
        declared, ignored = _declared_by(taker)
        read = {name: kind for name, kind in declared.items() if name not in ignored}
        if _UNNAMED in self._given:
            require(len(read) == 1, f"say which input the file is for, as in --input NAME=FILE: {list(read)}")
        spare = {name for name in self._optional if not {name, name.removesuffix(":0")} & declared.keys()}
        named = {name: x for name, x in self._given.items() if name not in spare}
        given = {resolve("input", name or next(iter(read)), declared): x for name, x in named.items()}
        require(len(given) == len(named), "--input names a tensor twice")
        values = {name: given.get(name, shape) for name, (shape, _) in read.items()}
        _refuse_missing({name: x for name, x in values.items() if x is None or isinstance(x, tuple)}, invent)
        rng, arrays = np.random.default_rng(seed), {}
        for name, (shape, dtype) in read.items():
            value, dtype = values[name], dtype or np.dtype(np.float32)
            with blame(f"input {name!r}"):
                if isinstance(value, Path):
                    arrays[name] = self._image(name, value, shape, dtype)
                else:
                    arrays[name] = (
                        _random(rng, value, dtype, batch) if isinstance(value, tuple) else as_array(value, dtype)
                    )
        known = [(shape, arrays[name]) for name, (shape, _) in read.items()]
        return [
            arrays[name] if name in read else stand_in(TensorSpec(shape or (), dtype or "float32"), known)
            for name, (shape, dtype) in declared.items()
        ]

    def _image(self, name: str, path: Path, shape: Shape | None, dtype: DType) -> Array:
        from opkiln.tools import image_files

        levels = self._pixels or image_files.usual_levels(dtype)
        array = image_files.read(path, shape, dtype, levels, self._resize)
        if not self._pixels:
            # No file says which scale a model was trained on.
            scale = f"black as {levels[0]} and white as {levels[1]}"
            click.echo(f"{name}: read {path} as {TensorSpec.of(array)}, {scale}; --pixels sets those", err=True)
        return array


def _declared_by(taker: "opkiln.Graph | opkiln.Module") -> tuple[Declared, Collection[str]]:
    """And the names of the inputs that it ignores."""
    if not isinstance(taker, opkiln.Module):
        return taker.declared_inputs, taker.ignored_inputs
    specs = {str(spec.name): spec for spec in taker.inputs}
    return {name: (x.shape, x.dtype) for name, x in specs.items()}, [name for name, x in specs.items() if x.ignored]


def _refuse_missing(shapes: Mapping[str, Shape | None], invent: bool) -> None:
    """One message for all the inputs that have no file, or with `invent`, no shape to draw."""
    lines = []
    for name, shape in shapes.items():
        if not invent:
            lines.append(f"input {name!r}: needs a value: pass --input {name}=FILE")
        elif shape is None or None in shape[1:]:
            example = "x".join(str(size or (224 if axis else 1)) for axis, size in enumerate(shape or (1, 224, 224, 3)))
            known = "unknown" if shape is None else format_shape(shape)
            lines.append(
                f"input {name!r}: the model leaves its shape {known}; give one, as in --input {name}={example}"
            )
    require(not lines, "\n".join(lines))


def _random(rng: np.random.Generator, shape: Shape, dtype: DType, batch: int) -> Array:
    sizes = [batch if size is None else size for size in shape]
    if dtype.kind in "iub":
        # Bytes are pixels or quantized values. Wider integers are often indices, so they stay small.
        return np.asarray(rng.integers(0, 256 if dtype.kind != "b" and dtype.itemsize == 1 else 2, sizes)).astype(dtype)
    return np.asarray(rng.standard_normal(sizes, np.float32)).astype(dtype)
