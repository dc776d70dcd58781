"""The flags that several commands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from npucc.options.choices import Allocator, Observer, Preset, Scheme, Task, WindowAttention

ArtifactPath = Annotated[Path, Argument(metavar="ARTIFACT", help="An .nxq file.")]
Source = Annotated[
    str,
    Argument(
        metavar="SOURCE",
        help="A Hugging Face id or folder, file.py:function, example:NAME, .onnx, .pt2 or .nir.",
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
Strict = Annotated[
    bool | None, Option("--strict", help="Fail if an operator can't run on the NPU.")
]
DisableFold = Annotated[list[str] | None, Option(metavar="NAME", help="Turn a fold off.")]
DropRoundTrips = Annotated[
    bool | None,
    Option(
        "--drop-float-round-trips", help="Drop casts such as f32 to f16 to f32, though they round."
    ),
]
Plugins = Annotated[
    list[str] | None, Option(help="A Python file, module or library that defines custom operators.")
]
Trust = Annotated[
    bool | None,
    Option("--trust", help="Let SOURCE run code: unrestricted pickle, or a model's remote code."),
]
ConfigFile = Annotated[
    Path | None, Option(help="Options in a TOML, YAML or JSON file; flags come first.")
]


def _quantizing(*names: str, **how: Any) -> Any:
    return Option(*names, rich_help_panel="Quantization", case_sensitive=False, **how)


Calibration = Annotated[
    str | None,
    _quantizing(
        metavar="PATH",
        help="Pictures, tensor files, a list of paths, text, JSON Lines, or `random`.",
    ),
]
PresetName = Annotated[Preset | None, _quantizing(help="Defaults for a kind of model.")]
ErrorBudget = Annotated[
    float | None, _quantizing(help="The relative error that auto may add for speed (default 0.03).")
]
Ignores = Annotated[
    list[str] | None,
    _quantizing(metavar="SELECTOR", help="Keep these nodes in float, on the host."),
]
Overrides = Annotated[
    list[str] | None,
    _quantizing(metavar="SELECTOR=BITS", help="Give these nodes other bits, such as w8 or a16."),
]
ObserverName = Annotated[
    Observer | None, _quantizing(help="How 8-bit ranges are clipped (default mse).")
]
Percentile = Annotated[float | None, _quantizing(help="For that observer (default 99.999).")]
GroupSize = Annotated[
    int | None, _quantizing(help="Of 4-bit weights (default 32); 0 is by channel.")
]
EmbeddingBits = Annotated[
    str | None, _quantizing(metavar="8|4|float", help="Of embedding tables (default 8).")
]
BiasCorrection = Annotated[
    bool | None, _quantizing(help="Undo the shift that rounding gives a channel's mean.")
]
Gptq = Annotated[
    bool | None, _quantizing(help="Round weights by GPTQ (default: given enough data).")
]
SmoothQuant = Annotated[
    bool | None, _quantizing(help="Move outliers from activations into weights.")
]
SmoothingAlpha = Annotated[
    float | None, _quantizing(help="SmoothQuant's strength (default: searched).")
]
DynamicActivations = Annotated[
    bool | None, _quantizing(help="Per-token scales (default: if the target has them).")
]
Device = Annotated[str | None, _quantizing(metavar="cpu|cuda", help="Where to calibrate.")]
MemoryLimit = Annotated[
    str | None,
    _quantizing(metavar="SIZE", help="Such as 2GB (default 4GB); the rest goes to disk."),
]


def _entry(**how: Any) -> Any:
    return Option(rich_help_panel="Entry points", case_sensitive=False, **how)


TaskName = Annotated[
    Task | None,
    _entry(help="Default: generate for a Hugging Face language model, unless --inputs is given."),
]
Shapes = Annotated[
    list[str] | None,
    _entry(metavar="NAME=1x3x224x224[,...]", help="A variant for inputs of these sizes."),
]
Outputs = Annotated[
    list[str] | None, _entry(metavar="SELECTOR[,...]", help="End the graph at these nodes.")
]
MaxContext = Annotated[int | None, _entry(help="The tokens that the cache holds (default 1024).")]
PrefillChunk = Annotated[
    int | None, _entry(help="The tokens that one prefill call reads (default 64).")
]
DecodeWindow = Annotated[int | None, _entry(help="Add an entry point that scores so many tokens.")]
WindowAttentionName = Annotated[
    WindowAttention | None, _entry(help="Whether a window's tokens see later ones.")
]
ImageSizes = Annotated[
    list[str] | None,
    _entry(metavar="WxH[,WxH...]", help="A variant of the vision tower for such images."),
]
EntryName = Annotated[
    str | None, Option(metavar="NAME", help="The entry point (default: the first).")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass
class CompileFlags:
    """The flags of every command that compiles a SOURCE. Each is a keyword of `npucc.compile`."""

    target: Target = None
    inputs: Inputs = None
    config: ConfigFile = None
    calibration: Calibration = None
    task: TaskName = None
    shapes: Shapes = None
    outputs: Outputs = None
    max_context: MaxContext = None
    prefill_chunk: PrefillChunk = None
    decode_window: DecodeWindow = None
    window_attention: WindowAttentionName = None
    image_size: ImageSizes = None
    quant: Quant = None
    preset: PresetName = None
    error_budget: ErrorBudget = None
    ignore: Ignores = None
    override: Overrides = None
    observer: ObserverName = None
    percentile: Percentile = None
    group_size: GroupSize = None
    embedding_bits: EmbeddingBits = None
    bias_correction: BiasCorrection = None
    gptq: Gptq = None
    smoothquant: SmoothQuant = None
    smoothing_alpha: SmoothingAlpha = None
    dynamic_activations: DynamicActivations = None
    device: Device = None
    memory_limit: MemoryLimit = None
    allocator: AllocatorName = None
    pin: Pins = None
    tie: Ties = None
    chips: Chips = None
    max_segments: MaxSegments = None
    core_mode: CoreMode = None
    strict: Strict = None
    disable_fold: DisableFold = None
    drop_float_round_trips: DropRoundTrips = None
    plugin: Plugins = None
    trust: Trust = None


@cache
def _compile_parameters() -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(CompileFlags, eval_str=True).parameters
    return {name: each.replace(kind=each.KEYWORD_ONLY) for name, each in parameters.items()}


def with_compile_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds them to a command, whose parameter `given` then gets those that were set."""

    @wraps(command)
    def flagged(**arguments: Any) -> None:
        shared = {name: arguments.pop(name) for name in _compile_parameters()}
        command(**arguments, given={k: v for k, v in shared.items() if v not in (None, [])})

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [*(each for each in own if each.name != "given"), *_compile_parameters().values()]
    flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flagged.__annotations__ = {each.name: each.annotation for each in parameters}
    return flagged
