"""Calibration data as users keep it: pictures, tensor files, lists of paths, text, JSON Lines."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from npucc.core.sentinels import MASK_SENTINEL
from npucc.hf.errors import unprepared
from npucc.interp.pytree import named_tensors, with_tensors
from npucc.interp.tensor_files import SUFFIXES, read_tensors
from npucc.options.config import RANDOM
from npucc.quant.samples import Arrays
from npucc.util.text_files import read_text
from npucc_ir.diagnostics import Code, describe, error

if TYPE_CHECKING:
    from npucc.hf.preprocess import Preprocessor

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif")
_JSON_LINES = (".jsonl", ".ndjson")
_TEXTS = (".txt", ".text", ".lst", ".list", ".md", ".raw", "")
_RANDOM_SAMPLES = 8


class Prompt(NamedTuple):
    name: str
    text: str
    images: list[Image.Image]


class RunningText(NamedTuple):
    name: str
    text: str


def read_samples(
    given: Any, example: Mapping[str, Any], preprocessor: Preprocessor | None
) -> Iterator[Any]:
    """Samples one at a time, with pictures and text prepared in the shapes of the example."""
    if given is None or (isinstance(given, str) and given == RANDOM):
        yield from _random(example) if given else [example]
        return
    for item in read_items(given):
        if not isinstance(item, Prompt | RunningText):
            yield item
        elif preprocessor is None:
            lacking = ("text", "tokenizer") if item.text else ("a picture", "image processor")
            raise unprepared(item.name, *lacking)
        elif isinstance(item, Prompt):
            text = preprocessor.prompt(item.text, example, item.name) if item.text else {}
            for pixels in [preprocessor.image(image, item.name) for image in item.images] or [{}]:
                yield Arrays(item.name, {**text, **pixels}, prepared=True)
        else:
            yield from (
                Arrays(item.name, each, prepared=True)
                for each in preprocessor.windows(item.text, example, item.name)
            )


def read_items(given: Any) -> Iterator[Any]:
    """Read raw items from a path, or from what a Python program gives."""
    if isinstance(given, str | os.PathLike):
        yield from _from_path(Path(given))
    elif isinstance(given, Mapping):
        yield given
    elif isinstance(given, Tensor | np.ndarray):
        yield Arrays("data", {"arr_0": torch.as_tensor(given)})
    elif not isinstance(given, Iterable):
        message = (
            f"calibration must be a path or an iterable of samples, and is a {type(given).__name__}"
        )
        raise error(Code.BAD_CALIBRATION, message)
    else:
        for number, sample in enumerate(given):
            if isinstance(sample, os.PathLike):
                yield from _from_path(Path(sample))
            elif isinstance(sample, Image.Image):
                yield Prompt(f"sample {number}", "", [sample.convert("RGB")])
            elif isinstance(sample, str) and sample.strip():
                yield Prompt(f"sample {number}", sample, [])
            elif not isinstance(sample, str):
                yield sample


def _random(example: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Draw samples with the example's mean and spread. Integers and masks stay as they are."""
    generator = torch.Generator().manual_seed(0)

    def drawn(own: Tensor) -> Tensor:
        if (
            not own.is_floating_point()
            or own.is_meta
            or own.numel() < 2
            or not own.abs().max() < -MASK_SENTINEL
        ):
            return own
        spread, mean = torch.std_mean(own.detach().float().cpu())
        return (torch.randn(own.shape, generator=generator) * (spread or 1) + mean).to(own.dtype)

    for _ in range(_RANDOM_SAMPLES):
        yield with_tensors(dict(example), map(drawn, named_tensors(dict(example)).values()))


def _from_path(path: Path) -> Iterator[Arrays | Prompt | RunningText]:
    suffix = path.suffix.lower()
    if path.is_dir():
        for file in _in_folder(path):
            yield from _from_path(file)
    elif suffix in SUFFIXES:
        yield Arrays(f"file {path}", read_tensors(path))
    elif suffix in _IMAGES:
        yield Prompt(f"file {path}", "", [read_image(path, Code.BAD_CALIBRATION)])
    elif suffix in _JSON_LINES:
        yield from _from_json_lines(path)
    elif suffix not in _TEXTS:
        raise error(Code.BAD_CALIBRATION, f"{path} is no kind of calibration data", help=_KINDS)
    elif (listed := _listed(path, text := read_text(path))) is not None:
        for file in listed:
            yield from _from_path(file)
    else:
        yield RunningText(f"file {path}", text)


_KINDS = (
    f"give pictures, {', '.join(SUFFIXES)} files, a .txt file of paths or of text, or a .jsonl file"
)


def _in_folder(folder: Path) -> list[Path]:
    """The data files in a folder. Labels and notes beside pictures or tensors are not data."""
    visible = (
        f
        for f in folder.rglob("*")
        if not any(p.startswith(".") for p in f.relative_to(folder).parts)
    )
    files = sorted(file for file in visible if file.is_file())
    for kinds in (_JSON_LINES, SUFFIXES + _IMAGES, (".txt",)):
        if found := [file for file in files if file.suffix.lower() in kinds]:
            return found
    raise error(Code.BAD_CALIBRATION, f"{folder} holds no calibration data", help=_KINDS)


def _listed(path: Path, text: str) -> list[Path] | None:
    """The files that a text lists, or None if it is running text."""
    lines = {n: line.strip().strip("\"'") for n, line in enumerate(text.splitlines(), 1)}
    entries = {n: line for n, line in lines.items() if line and not line.startswith("#")}
    if not entries:
        raise error(Code.BAD_CALIBRATION, f"{path} holds no calibration data", help=_KINDS)
    if 2 * sum(line.lower().endswith(SUFFIXES + _IMAGES) for line in entries.values()) < len(
        entries
    ):
        return None
    files = {n: _named_file(line, path, n) for n, line in entries.items()}
    for number, file in files.items():
        if file.suffix.lower() not in SUFFIXES + _IMAGES:
            raise error(
                Code.BAD_CALIBRATION, f"{path}, line {number}: {file} is no picture or tensor file"
            )
    return list(files.values())


def _named_file(name: str, listing: Path, line: int) -> Path:
    """Find a listed file: relative to its list, or else to the working folder."""
    for spelling in (name, name.replace("\\", "/")):
        for file in (listing.parent / os.path.expanduser(spelling), Path(spelling)):
            if os.path.isfile(file):
                return file
    raise error(Code.BAD_CALIBRATION, f"{listing}, line {line}: there is no file {name}")


def _from_json_lines(path: Path) -> Iterator[Prompt]:
    help = 'each line is an object such as {"prompt": "What is this?", "image": "cat.jpg"}'
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"{path}, line {number}"
        try:
            record = json.loads(line) if line.strip() else None
        except ValueError as failure:
            raise error(
                Code.BAD_CALIBRATION, f"{where} is not JSON: {failure}", help=help
            ) from None
        if record is None:
            continue
        fields = (
            {str(k).strip().lower(): v for k, v in record.items()}
            if isinstance(record, dict)
            else {}
        )
        prompt = fields.get("prompt") or fields.get("text")
        images = fields.get("images") or fields.get("image") or []
        images = [images] if isinstance(images, str) else images
        is_valid = (
            isinstance(prompt, str | None)
            and isinstance(images, list)
            and all(isinstance(i, str) for i in images)
        )
        if not is_valid or not (prompt or images):
            raise error(Code.BAD_CALIBRATION, f"{where} has no prompt or image", help=help)
        files = (_named_file(image, path, number) for image in images)
        yield Prompt(
            f"file {where}",
            prompt or "",
            [read_image(file, Code.BAD_CALIBRATION) for file in files],
        )


def read_image(path: Path, code: Code) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as failure:
        message = f"can't read the image {path}: {describe(failure, 120)}"
        raise error(code, message) from failure
