"""Compiles a model that generates: the vision tower's variants, prefill and decode."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from npucc.artifact.container import GENERATION, ArtifactFile
from npucc.artifact.generation import DECODE, PREFILL, WINDOW, Generation
from npucc.artifact.signature import Program
from npucc.color.precision import PrecisionPlan
from npucc.core.devices import NPU
from npucc.core.report import GenerationReport, Report
from npucc.driver.generate.calibration import CalibrationPrompts
from npucc.driver.generate.decoder_graphs import (
    add_cache,
    as_program,
    decoder_template,
    drop_logits,
    from_ids_alone,
)
from npucc.driver.generate.shape_template import ShapeTemplate
from npucc.driver.generate.vision_towers import VisionTowers
from npucc.driver.stages import Entry, Stages
from npucc.hf.chat import Chat, files_of
from npucc.hf.decoder_inputs import stock_class
from npucc.quant.integer_binding import Quantization
from npucc.quant.samples import hold_samples
from npucc_ir.diagnostics import Code, error
from npucc_ir.graph import Graph, Node, Value

_DEFAULT_CONTEXT = 1024
# The decoder is calibrated on runs of this many tokens; without data, on fewer.
_CALIBRATION_TOKENS = {True: 512, False: 256}
_IN_FLOAT = "because it is computed from position or token ids alone, which rounding would blur"


class _Instance(NamedTuple):
    """A graph from the template. `nodes` are in the template's order, those since erased too."""

    program: Program
    nodes: list[Node]


def build(stages: Stages) -> tuple[Report, ArtifactFile | None]:
    job, options = stages.job, stages.options
    model: Any = job.source.model
    context = options.max_context or _default_context(model)
    chunk, window = min(options.prefill_chunk, context), options.decode_window or 0
    if window > context:
        raise error(
            Code.BAD_OPTION, f"--decode-window {window} exceeds the context of {context} tokens"
        )

    towers = VisionTowers(stages)
    template = decoder_template(model, towers.example_row, context, stages.program)
    instance = partial(_instance, template, context, causal=True)
    steps: dict[str, Callable[..., _Instance]] = {
        DECODE: partial(instance, 1),
        PREFILL: partial(instance, chunk, scores=False),
    }
    if window:
        steps[WINDOW] = partial(instance, window, causal=options.window_attention == "causal")
    # The decoder is calibrated once, on long runs of tokens and so without a cache.
    length = min(_CALIBRATION_TOKENS[job.config.has_real_data], context)
    whole = template.at(length)
    decode = steps[DECODE]()
    stages.survey([decode.program.graph, *towers.graphs])

    # Decoding sets the pace, so it has first pick. The others use its weights and cache.
    reserved = [_working_bytes(template.at(max(chunk, window)))] * options.chips
    leading = _colored(stages, decode, reserved)
    devices = [leading.devices[node] for node in decode.nodes]
    tower_entries = towers.color(_held_bytes(leading, options.chips))
    calibrated = _colored(stages, _Instance(as_program(whole), whole.nodes), None, devices)

    chat = (
        Chat(getattr(model, "name_or_path", ""), model.config, bool(tower_entries))
        if not job.config.dry_run
        else None
    )
    if chat and any(entry.needs_calibration for entry in (calibrated, *tower_entries.values())):
        prompts = CalibrationPrompts(stages, chat, towers, length)
        for name, entry in tower_entries.items():
            if entry.needs_calibration:
                samples = hold_samples(
                    entry.program, {}, prompts.tower_calls(name), stages.resources
                )
                tower_entries[name] = stages.quantize(
                    entry, samples, has_variants=len(tower_entries) > 1
                )
        if calibrated.needs_calibration:
            calibrated = stages.quantize(
                calibrated, hold_samples(calibrated.program, {}, prompts.runs(), stages.resources)
            )

    entries = {}
    for name, make in steps.items():
        made = make(constants_of=whole)
        # With other bits the decode step might be placed otherwise, and then it too must follow.
        is_free = (
            name == DECODE and calibrated.coloring.precisions is calibrated.quant_plan.precisions
        )
        entry = _colored(stages, made, reserved) if is_free else _colored(stages, made, (), devices)
        entries[name] = _quantized_like(calibrated, made, entry)
    entries |= tower_entries
    reports = stages.reports(entries)
    estimates = _estimates(reports, towers, context, chunk)
    for report in reports.values():
        report.generation = estimates
    if chat is None:
        return reports[DECODE], None
    files = files_of(model.name_or_path) if chat.tokenizer else {}
    generation = Generation(
        max_context=context,
        chunk=chunk,
        window=window,
        model_class=stock_class(model),
        config=towers.config_json,
        defaults=json.loads(model.generation_config.to_json_string()),
        towers=towers.variants,
        files=list(files),
    )
    parts = {GENERATION: generation.model_dump_json().encode()} | {
        f"files/{n}": data for n, data in files.items()
    }
    return reports[DECODE], stages.write(entries, reports, parts)


def _default_context(model: Any) -> int:
    text = model.config.get_text_config(decoder=True)
    return min(getattr(text, "max_position_embeddings", None) or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)


def _instance(
    template: ShapeTemplate,
    context: int,
    length: int,
    causal: bool,
    scores: bool = True,
    constants_of: Graph | None = None,
) -> _Instance:
    graph = template.at(length, constants_of)
    nodes = add_cache(graph, template.windows, context, causal)
    if not scores:
        drop_logits(graph)
    return _Instance(as_program(graph), nodes)


def _colored(
    stages: Stages, instance: _Instance, taken: Sequence[int] | None, devices: Sequence[int] = ()
) -> Entry:
    given = {
        node: device
        for node, device in zip(instance.nodes, devices, strict=False)
        if not node.erased
    }
    in_float = dict.fromkeys(from_ids_alone(instance.program.graph), _IN_FLOAT)
    return stages.color(instance.program, taken, given, in_float)


def _quantized_like(calibrated: Entry, made: _Instance, entry: Entry) -> Entry:
    """Each node and value takes the bits, encodings and weights of its calibrated twin."""
    if (source := calibrated.quantization) is None:
        return entry
    originals = {
        ours: theirs
        for ours, theirs in zip(made.nodes, calibrated.coloring.nodes, strict=True)
        if not ours.erased
    }
    twins: dict[Value, Value] = dict(
        zip(made.program.graph.inputs, calibrated.program.graph.inputs, strict=False)
    )
    for ours, theirs in originals.items():
        twins.update(zip(ours.results, theirs.results, strict=True))
    bits = calibrated.coloring.precisions.activation_bits
    plan: PrecisionPlan = replace(
        entry.coloring.precisions,
        activation_bits={v: bits[t] for v, t in twins.items() if t in bits},
    )
    coloring = entry.coloring if plan == entry.coloring.precisions else entry.recolor(plan)
    quantization = Quantization(
        source.calibration,
        {node: None for node, original in originals.items() if original in source.npu_nodes},
        {node for node, original in originals.items() if original in source.tables},
        {
            value: source.encodings[twin]
            for value, twin in twins.items()
            if twin in source.encodings
        },
        {value: source.smoothed[twin] for value, twin in twins.items() if twin in source.smoothed},
        originals,
    )
    return replace(
        entry, coloring=coloring, quantization=quantization, took_effect=calibrated.took_effect
    )


def _working_bytes(graph: Graph) -> int:
    """An estimate of what a graph's activations need: twice its widest node's, in 16 bits."""
    inner = (node for node in graph.nodes if not any(value.output_slots for value in node.results))
    return 4 * max(
        sum(v.type.elements for v in (*n.operands, *n.results) if not v.is_constant) for n in inner
    )


def _held_bytes(entry: Entry, chips: int) -> list[int]:
    """Entry points run in turn, so only weights and the cache are lost to the others."""
    memory = entry.coloring.plan.memory
    return [memory[chip].weight_bytes if chip in memory else 0 for chip in range(NPU, NPU + chips)]


def _estimates(
    reports: Mapping[str, Report], towers: VisionTowers, context: int, chunk: int
) -> GenerationReport:
    """For the example's prompt and images."""
    decode, prefill = (reports[name].summary.estimated_us for name in (DECODE, PREFILL))
    tokens = min(towers.example_row["input_ids"].shape[1], context)
    images = sum(reports[name].summary.estimated_us for name in towers.example_calls)
    return GenerationReport(
        max_context=context,
        prefill_chunk=chunk,
        prompt_tokens=tokens,
        first_token_us=round(images + -(-(tokens - 1) // chunk) * prefill + decode, 3),
        tokens_per_s=round(1e6 / decode, 3),
    )
