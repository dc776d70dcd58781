"""Tells of the vendor's own formats, which users will take for npucc's."""

from __future__ import annotations

from pathlib import Path

from npucc_ir.diagnostics import Code, error

VENDOR_FORMATS = {
    ".mxq": "a model that Mobilint's compiler has quantized and compiled for its chips",
    ".mblt": "the graph that Mobilint's compiler parses a model into",
}


def refuse_vendor_file(path: Path) -> None:
    if (kind := VENDOR_FORMATS.get(path.suffix.lower())) is not None:
        raise error(
            Code.VENDOR_FILE,
            f"can't read {path}: an {path.suffix.lower()} file is {kind}. Its format is"
            " proprietary and not published, and npucc is independent of Mobilint",
            help="compile the model it was made from: a PyTorch model, a .pt2 or an .onnx file",
        )
