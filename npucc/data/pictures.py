"""Reads pictures, and turns them into a model's input by a recipe or by its image processor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from npucc.artifact.generation import Generation
from npucc.data.items import Frame, Piece
from npucc.hf.dummy_inputs import PAGE
from npucc.options.preprocess import Recipe
from npucc_ir.diagnostics import Code, describe, error

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".avif"),
    *(".tif", ".tiff", ".gif", ".ppm", ".pgm"),
)
_LETTERBOX_GREY = (114, 114, 114)  # as YOLO's own code pads
_SMALLEST_SIDE = 5  # an axis that is shorter is more likely to hold coordinates than pixels


def read_picture(path: Path, code: Code = Code.BAD_INPUT) -> Image.Image:
    try:
        with Image.open(path) as image:
            return as_rgb(image, str(path))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as failure:
        raise error(code, f"can't read the image {path}: {describe(failure, 120)}") from failure


def as_rgb(image: Image.Image, name: str) -> Image.Image:
    """A picture as a viewer shows it: upright, in 8 bits, and over white where it is clear."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        deep = np.asarray(image)
        if image.mode == "F" or not 0 <= deep.min() <= deep.max() <= 0xFFFF:
            message = f"the pixels of {name} have 32 bits, so its black and white are not known"
            raise error(Code.BAD_INPUT, message, help="save it with 8 or 16 bits, or as .npy")
        image = Image.fromarray((deep / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


class PictureInput(NamedTuple):
    """The input of a model that takes a picture."""

    name: str
    like: Tensor
    channels_last: bool

    @staticmethod
    def among(example: Mapping[str, Any]) -> PictureInput | None:
        """Find it by its shape. Colour beats grey, which may be a mask beside it."""
        found = [
            PictureInput(name, each, is_last)
            for name, each in example.items()
            if isinstance(each, Tensor) and each.dim() in (3, 4) and each.dtype is not torch.bool
            for is_last in (False, True)
        ]
        fitting = (e for e in found if e.channels in (1, 3) and min(e.size) >= _SMALLEST_SIDE)
        return max(fitting, key=lambda each: (each.channels, each.like.dim()), default=None)

    @property
    def channels(self) -> int:
        return self.like.shape[-1 if self.channels_last else -3]

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.like.shape[-3:-1] if self.channels_last else self.like.shape[-2:]
        return width, height

    @property
    def rows(self) -> int:
        return self.like.shape[:-3].numel()

    def filled(self, planes: Tensor) -> dict[str, Tensor]:
        """The input that holds this [channels, height, width] in each row of its batch."""
        laid_out = planes.movedim(0, -1) if self.channels_last else planes
        return {self.name: laid_out.to(self.like.dtype).expand(self.like.shape).contiguous()}


def resized(
    image: Image.Image, size: tuple[int, int], how: str, resample: int = Image.Resampling.BILINEAR
) -> tuple[Image.Image, Frame]:
    """Bring a picture to a size: by `stretch`, by a central `crop`, or by `letterbox`."""
    (width, height), method = image.size, Image.Resampling(resample)
    if how == "stretch":
        return image.resize(size, method), Frame(size, (0, 0, width, height))
    zoom = (max if how == "crop" else min)(size[0] / width, size[1] / height)
    across, down = (size[0] / zoom - width) / 2, (size[1] / zoom - height) / 2
    frame = Frame(size, (-across, -down, width + across, height + down))
    if how == "crop":
        return ImageOps.fit(image, size, method), frame
    inner = image.resize((max(round(width * zoom), 1), max(round(height * zoom), 1)), method)
    canvas = Image.new("RGB", size, _LETTERBOX_GREY)
    canvas.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
    return canvas, frame


def size_distance(size: tuple[int, int], other: tuple[int, int]) -> tuple[float, float]:
    """How far two sizes are apart: first in shape, and then in area."""
    wider, taller = (math.log(ours / theirs) for ours, theirs in zip(size, other, strict=True))
    return round(abs(wider - taller), 1), abs(wider + taller)


def nearest_size(image: Image.Image, generation: Generation) -> tuple[int, int]:
    """The size, of those that a vision tower was compiled for, that suits a picture best."""
    sizes = (each.sizes[0] for each in generation.towers if len(each.sizes) == 1)
    return min(sizes, key=partial(size_distance, image.size))


def by_recipe(image: Image.Image, recipe: Recipe, wanted: PictureInput) -> Piece:
    is_grey = wanted.channels == 1
    if (is_grey and recipe.channels in ("rgb", "bgr")) or (
        max(len(recipe.mean), len(recipe.std)) > wanted.channels
    ):
        message = f"--preprocess is for three channels, and input {wanted.name} has one"
        raise error(Code.BAD_OPTION, message, help="give channels=gray, and one mean and one std")
    image, frame = resized(image, wanted.size, recipe.resize)
    image = image.convert("L") if is_grey or recipe.channels == "gray" else image
    planes = torch.from_numpy(np.atleast_3d(np.array(image))).movedim(-1, 0)
    planes = planes.flip(0) if recipe.channels == "bgr" else planes
    if wanted.like.is_floating_point():
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (recipe.mean, recipe.std))
        planes = (planes / recipe.scale - mean) / std
    elif wanted.like.dtype is torch.int8:
        planes = planes.int() - 128
    return Piece(wanted.filled(planes), frame=frame, copies=wanted.rows)


def by_processor(image: Image.Image, processor: Any, example: Mapping[str, Any]) -> Piece:
    """Prepare a picture as the processor does, at the size that the model was compiled for."""

    def encoded(image: Image.Image, **settings: bool) -> Mapping[str, Any]:
        return dict(processor(images=image, return_tensors="pt", **settings))

    wanted, pixels = PictureInput.among(example), example.get("pixel_values")
    if wanted is None or (isinstance(pixels, Tensor) and pixels.dim() != 4):
        # It is cut into patches or tiles, whose number follows its size.
        grid = example.get("image_grid_thw")
        size = PAGE if grid is None else (grid[0, 1:].flip(0) * processor.patch_size).tolist()
        made = encoded(image.resize(size))
        return Piece({n: t.to(example[n].dtype) for n, t in made.items() if n in example})
    image = image.convert("L") if wanted.channels == 1 else image
    frame = Frame(wanted.size, (0, 0, *image.size))
    if _own_size(processor, image.mode) == wanted.size:
        made = encoded(image)
    else:
        crops = getattr(processor, "do_center_crop", None) or getattr(processor, "crop_pct", None)
        resample = getattr(processor, "resample", Image.Resampling.BILINEAR)
        image, frame = resized(image, wanted.size, "crop" if crops else "stretch", resample)
        steps = ("do_resize", "do_center_crop", "do_pad")
        made = encoded(image, **{step: False for step in steps if getattr(processor, step, None)})
    planes = made["pixel_values"][0]
    if planes.shape != (wanted.channels, *wanted.size[::-1]):
        message = (
            f"the image processor gives {list(planes.shape)}, and input {wanted.name} is"
            f" {list(wanted.like.shape)}"
        )
        raise error(Code.BAD_INPUT, message, help="give a recipe with --preprocess")
    others = {n: torch.as_tensor(made[n]) for n in made if n in example and n != "pixel_values"}
    # The picture fills its frame. A processor that is told not to pad gives no mask at all.
    if isinstance(mask := example.get("pixel_mask"), Tensor):
        others["pixel_mask"] = torch.ones_like(mask)
    return Piece(others | wanted.filled(planes), frame=frame, copies=wanted.rows)


_OWN_SIZES: WeakKeyDictionary[Any, tuple[int, int] | None] = WeakKeyDictionary()


def _own_size(processor: Any, mode: str) -> tuple[int, int] | None:
    """The size that a processor gives every picture; None if it follows the picture's."""
    if processor not in _OWN_SIZES:
        wide, tall = (
            processor(images=Image.new(mode, size), return_tensors="pt")["pixel_values"].shape
            for size in ((600, 200), (200, 600))
        )
        _OWN_SIZES[processor] = (wide[-1], wide[-2]) if wide == tall else None
    return _OWN_SIZES[processor]
