"""Calibration data in files: images, and tensor files that hold one sample each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageOps
from torch import Tensor

from npucc.quant.samples import FileSample
from npucc.runtime.tensor_files import SUFFIXES, read_tensors
from npucc_ir.diagnostics import Code, describe, error

ImageEncoder = Callable[[Image.Image], Mapping[str, Tensor]]

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")


class _Samples:
    """Read one at a time, and of known length for the progress bar."""

    def __init__(self, files: Sequence[Path], encode_image: ImageEncoder | None) -> None:
        self._files = files
        self._encode_image = encode_image

    def __len__(self) -> int:
        return len(self._files)

    def __iter__(self) -> Iterator[FileSample]:
        return map(self._read, self._files)

    def _read(self, path: Path) -> FileSample:
        if path.suffix.lower() in SUFFIXES:
            return FileSample(str(path), read_tensors(path))
        if self._encode_image is None:
            raise error(
                Code.BAD_CALIBRATION,
                f"{path} is an image, and the model has no image processor to prepare it",
                help="save each prepared sample as an .npz or .npy file",
            )
        try:
            with Image.open(path) as image:
                upright = ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, ValueError) as failure:
            message = f"can't read the image {path}: {describe(failure, 120)}"
            raise error(Code.BAD_CALIBRATION, message) from failure
        return FileSample(str(path), self._encode_image(upright), partial=True)


def read_samples(path: Path, encode_image: ImageEncoder | None) -> _Samples:
    """The samples in a file, or in a folder and those below it."""
    candidates = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    files = [file for file in candidates if file.suffix.lower() in SUFFIXES + _IMAGE_SUFFIXES]
    if not files:
        help = f"give images, or {', '.join(SUFFIXES)} files that hold one sample each"
        raise error(Code.BAD_CALIBRATION, f"{path} holds no calibration data", help=help)
    return _Samples(files, encode_image)
