"""What a compilation decided, and why. `--json` prints this model. All times are estimates."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from npucc_ir.diagnostics import Diagnostic

UNPLACED = "none"  # the device of a node that could get no color


class Reason(BaseModel):
    kind: Literal[
        "illegal", "pinned", "ignored", "tied", "capacity", "segment-limit", "cost", "greedy"
    ]
    text: str


class NodeReport(BaseModel):
    name: str
    op: str
    device: str
    module: str
    source: str
    reason: Reason
    operands: list[str]
    results: list[str]
    macs: int
    weight_bits: int | None  # on the NPU; `none` has those that it is colored for
    activation_bits: int | None
    estimated_us: float
    segment: int
    fused_modules: list[str]  # other modules whose work this node does
    folds: list[str]
    declined_folds: dict[str, str]


class SegmentReport(BaseModel):
    device: str
    nodes: int
    first: str
    last: str
    macs: int
    compute_us: float
    transfer_us: float
    launch_us: float


class MemoryReport(BaseModel):
    """One chip's static memory plan, in bytes, at the bits that the graph is colored for."""

    device: str
    capacity_bytes: int
    weight_bytes: int
    state_bytes: int
    activation_bytes: int
    peak_live_bytes: int  # of the activations: no layout of this schedule's needs less


class OperatorReport(BaseModel):
    op: str
    count: int
    npu: int
    host: int
    mac_share: float
    time_share: float


class Summary(BaseModel):
    nodes: int
    npu_nodes: int
    host_nodes: int
    npu_segments: int
    macs: int
    npu_mac_share: float
    int8_mac_share: float
    estimated_us: float
    greedy_us: float
    lower_bound_us: float
    gap: float  # no plan is faster than this one by more than this share of its latency


class SelectorMatch(BaseModel):
    option: str
    selector: str
    nodes: int


class QuantizationReport(BaseModel):
    """What took effect."""

    samples: int
    observer: str
    smoothed_regions: int
    weights: dict[str, int]  # how many were rounded by each method
    corrected_biases: int
    activations: dict[str, int]  # how many have each kind of encoding
    # The outputs' relative RMS error, simulated on some of the samples; None if it couldn't run.
    error: float | None
    checked_samples: int


class EntryReport(BaseModel):
    name: str
    summary: Summary


class GenerationReport(BaseModel):
    """Estimates, with the cache half full."""

    max_context: int
    prefill_chunk: int
    prompt_tokens: int  # of the example
    first_token_us: float  # for that prompt, with its images
    tokens_per_s: float


class Report(BaseModel):
    target: str
    core_mode: str
    quant: str
    allocator: str
    summary: Summary
    operators: list[OperatorReport]
    segments: list[SegmentReport]
    memory: list[MemoryReport]
    nodes: list[NodeReport]
    diagnostics: list[Diagnostic]
    selectors: list[SelectorMatch] = []
    # With several entry points: the one that all of the above is about, and all of them.
    entry: str = ""
    entries: list[EntryReport] = []
    generation: GenerationReport | None = None
    quantization: QuantizationReport | None = None  # None in a dry run, or if nothing is quantized
