"""A picture or a text as the inputs to verify on."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from npucc.frontend.sources.base import Source
from npucc.quant.datasets import read_samples
from npucc.quant.samples import Arrays
from npucc_ir.diagnostics import Code, NpuccError, error

_SIDE = 448
_LEAVES = 3000


def with_prepared(source: Source, path: Path) -> Source:
    """Give a source the first sample that calibration would make of a file, as its example."""
    sample = next(read_samples(path, source.example, source.preprocessor), None)
    if not (isinstance(sample, Arrays) and sample.prepared):
        raise error(Code.BAD_INPUT, f"{path} is no tensor file, picture or text")
    return _with(source, sample.arrays)


def with_natural_picture(source: Source) -> Source:
    """Give a source a photo-like picture. Its own reaches beyond ranges that fit photographs."""
    if source.is_from_files and "pixel_values" in source.example and source.preprocessor:
        with suppress(NpuccError):  # it has no image processor
            return _with(source, source.preprocessor.image(dead_leaves(), "a made-up picture"))
    return source


def dead_leaves(seed: int = 0) -> Image.Image:
    """Draw discs whose sizes follow a power law, which have the statistics of a photograph."""
    random, canvas = np.random.default_rng(seed), Image.new("RGB", (_SIDE, _SIDE), "gray")
    draw = ImageDraw.Draw(canvas)
    for _ in range(_LEAVES):
        centre, radius = random.random(2) * _SIDE, min(6 / np.sqrt(random.random()), _SIDE / 2)
        shade = np.clip(random.normal(115, 55) + random.normal(0, 20, 3), 0, 255).astype(int)
        draw.ellipse([*(centre - radius), *(centre + radius)], fill=tuple(shade))
    return canvas.filter(ImageFilter.GaussianBlur(1))


def _with(source: Source, tensors: Mapping[str, Any]) -> Source:
    source.use_example((), {name: tensors.get(name, own) for name, own in source.example.items()})
    return source
