"""The flags that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from npucc.options import Allocator, Scheme

ArtifactPath = Annotated[Path, Argument(metavar="ARTIFACT", help="An .nxq file.")]
Source = Annotated[
    str,
    Argument(
        metavar="SOURCE", help="A Hugging Face id or folder, file.py:function, or example:NAME."
    ),
]
Target = Annotated[
    str | None, Option(help="A name from `npucc targets` (default aries-rb), or a .toml file.")
]
Inputs = Annotated[Path | None, Option(help="Inputs, as .npz, .npy or .safetensors.")]
Quant = Annotated[
    Scheme | None,
    Option(case_sensitive=False, help="Bits of weights and activations (default auto)."),
]
AllocatorName = Annotated[
    Allocator | None,
    Option(case_sensitive=False, help="greedy puts every legal op on the NPU (default optimal)."),
]
Pins = Annotated[
    list[str] | None,
    Option(metavar="SELECTOR=DEVICE", help="Put a node, op kind or module on host, npu or npu:N."),
]
Ties = Annotated[
    list[str] | None,
    Option(metavar="SELECTOR[,SELECTOR...]", help="Keep these nodes together on one device."),
]
Chips = Annotated[int | None, Option(min=1, help="How many chips there are (default 1).")]
MaxSegments = Annotated[
    int | None, Option(min=1, help="At most this many NPU segments; 1 gives head, body and tail.")
]
CoreMode = Annotated[
    str | None, Option(help="How the cores share work, such as single or global8.")
]
Strict = Annotated[bool, Option("--strict", help="Fail if an operator can't run on the NPU.")]
DisableFold = Annotated[list[str] | None, Option(metavar="NAME", help="Turn a fold off.")]
DropRoundTrips = Annotated[
    bool,
    Option(
        "--drop-float-round-trips", help="Drop casts such as f32 to f16 to f32, though they round."
    ),
]
Plugins = Annotated[
    list[str] | None, Option(help="A Python file, module or library that defines custom operators.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
