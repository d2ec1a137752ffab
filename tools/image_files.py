"""Image files as tensors, and back. docs/command-line.md states the rules."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from opkiln.errors import FileError, accessing, require
from opkiln.runtime.files import replacing
from opkiln.signature import Array, DType, Shape, format_shape

# The values of black and of white.
Levels = tuple[float, float]

# Not all that Pillow knows: it reads PostScript by running it.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_QUALITY: dict[str, dict[str, Any]] = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}}
_CHANNELS = (1, 3, 4)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class _Layout(NamedTuple):
    height: int | None
    width: int | None
    channels: int | None
    channels_first: bool

    @classmethod
    def of(cls, shape: Shape) -> "_Layout":
        sizes = shape[1:] if len(shape) == 4 and shape[0] in (1, None) else shape
        if len(sizes) == 2 and sizes[0] != 1 and (sizes[0] or not sizes[1]):  # Not a batch of vectors.
            return cls(sizes[0], sizes[1], 1, False)
        if len(sizes) == 3:
            if sizes[2] in _CHANNELS:
                return cls(sizes[0], sizes[1], sizes[2], False)
            # A batch of one grey image, with no axis for the channel, has the same order in memory.
            if sizes[0] in _CHANNELS or (len(shape) == 3 and sizes[0] is None and sizes[2] is not None):
                return cls(sizes[1], sizes[2], sizes[0] or 1, True)
            if sizes[2] is None:
                return cls(sizes[0], sizes[1], None, False)
        raise FileError(f"a tensor of shape {format_shape(shape)} is not one image of 1, 3 or 4 channels")


def usual_levels(dtype: DType) -> Levels:
    return {"bool": (0, 1), "int8": (-128, 127), "uint16": (0, 65535)}.get(dtype.name, (0, 255))


def read(path: Path, shape: Shape | None, dtype: DType, levels: Levels, resize: str | None) -> Array:
    """The image as a tensor of that shape. Where the shape is open, the image's own size holds."""
    with accessing(path):
        shape = shape or (1, None, None, None)
        pixels, layout = _decode(path), _Layout.of(shape)
        pixels = _with_channels(pixels, layout.channels or (1 if pixels.shape[2] <= 2 else 3))
        height, width = pixels.shape[:2]
        size = layout.width or width, layout.height or height
        if size != (width, height):
            require(
                resize,
                f"is {width} wide and {height} high, but the model takes {size[0]} by {size[1]}; "
                "pass --resize crop or --resize stretch",
            )
            pixels = np.dstack([_resized(plane, size, resize) for plane in np.moveaxis(pixels, 2, 0)])
        values = pixels * ((levels[1] - levels[0]) / 255) + levels[0]
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            require(limits.min <= min(levels) and max(levels) <= limits.max, f"{dtype} cannot hold the levels {levels}")
        values = (values.round() if dtype.kind in "iub" else values).astype(dtype)
        values = np.moveaxis(values, 2, 0) if layout.channels_first else values
        return values[:, :, 0] if len(shape) == 2 else values[None] if len(shape) == 4 else values


def _decode(path: Path) -> Array:
    """Upright pixels from 0 to 255, as float32: grey or RGB, then alpha if there is any."""
    try:
        # Pillow warns of a large image, and refuses one of twice that size.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as stored:
            # A camera's JPEG often carries a preview or a depth map as a second frame.
            frames = 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)
            is_deep = stored.mode.startswith("I;16") or (stored.mode, stored.format) == ("I", "PPM")
            image = ImageOps.exif_transpose(stored)
    except UnidentifiedImageError:
        raise FileError(f"is not a .npy file, a .npz file or an image ({', '.join(_FORMATS)})") from None
    except (Image.DecompressionBombError, ValueError, TypeError, LookupError, SyntaxError, EOFError) as error:
        raise FileError(f"cannot be read as an image: {error}") from None
    require(frames == 1, f"holds {frames} frames; save the one to use in a file of its own")
    if is_deep:
        return np.asarray(image, np.float32)[:, :, None] / 257
    require(image.mode not in ("I", "F"), "holds numbers that have no set black and white; save them as a .npy file")
    mode = ("L" if image.mode in ("1", "L", "LA") else "RGB") + "A" * image.has_transparency_data
    return np.atleast_3d(np.asarray(image.convert(mode), np.float32))


def _with_channels(pixels: Array, channels: int) -> Array:
    has_alpha = pixels.shape[2] in (2, 4)
    colour, alpha = (pixels[:, :, :-1], pixels[:, :, -1:]) if has_alpha else (pixels, np.float32(255))
    if has_alpha and channels != 4:
        colour = colour * (alpha / 255) + (255 - alpha)
    if channels == 1:
        return colour if colour.shape[2] == 1 else (colour @ _LUMA)[:, :, None]
    result = np.empty((*pixels.shape[:2], channels), np.float32)
    result[:, :, :3], result[:, :, 3:] = colour, alpha
    return result


def _resized(plane: Array, size: tuple[int, int], method: str | None) -> Array:
    image, smooth = Image.fromarray(plane), Image.Resampling.BILINEAR
    return np.asarray(ImageOps.fit(image, size, smooth) if method == "crop" else image.resize(size, smooth))


def is_image_name(path: Path) -> bool:
    return path.suffix.lower() in Image.registered_extensions()


def write(path: Path, array: Array, levels: Levels) -> int:
    """Gives the number of values that lay outside `levels`, and were clipped."""
    with replacing(path) as stream:
        kind, layout = Image.registered_extensions()[path.suffix.lower()], _Layout.of(array.shape)
        require(kind in _FORMATS, f"cannot write {kind}; the image formats are {', '.join(_FORMATS)}")
        require(array.size and array.dtype.kind != "c", f"{array.dtype}{list(array.shape)} is not an image")
        pixels = array[0] if array.ndim == 4 else array
        pixels = np.moveaxis(pixels, 0, 2) if layout.channels_first else pixels
        is_deep = array.dtype == np.uint16 and layout.channels == 1 and kind in ("PNG", "TIFF")
        white = 65535 if is_deep else 255
        values = ((pixels.astype(np.float64) - levels[0]) * (white / (levels[1] - levels[0]))).round()
        require(not np.isnan(values).any(), "the result holds NaNs, which an image cannot; write a .npy file")
        codes = values.clip(0, white).astype(np.uint16 if is_deep else np.uint8)
        image = Image.fromarray(codes.reshape(codes.shape[:2]) if layout.channels == 1 else codes)
        image.save(stream, kind, **_QUALITY.get(kind, {}))
        return int((codes != values).sum())
