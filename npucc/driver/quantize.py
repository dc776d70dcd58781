"""The stages that read weights and data: calibrate, quantize and check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from npucc.core.devices import HOST
from npucc.driver.job import Job
from npucc.driver.stages import colored
from npucc.driver.task import EntryPoint
from npucc.quant.integer_binding import Quantization
from npucc.quant.quantizer import Quantizer
from npucc_ir.graph import Value
from npucc_ir.tensors import Derived

T = TypeVar("T")


def quantize(job: Job, entry: EntryPoint) -> None:
    """Calibrate an entry point on its samples, round its weights, and simulate the outcome."""
    stage, coloring, options = job.progress.stage, entry.coloring, entry.options
    if entry.samples is None or options.quant == "none" or set(coloring.plan.devices) <= {HOST}:
        return
    quantizer = Quantizer(
        entry.program, entry.samples(), entry.quant_plan, options, job.resources, job.progress
    )
    if options.smoothquant and entry.may_smooth:
        with stage("smooth"):
            quantizer.smooth(coloring)
            job.after_pass("smooth", entry.program.graph)
    with stage("calibrate"):
        calibration = quantizer.calibrate(coloring, job.rounded, entry.keeps_outputs)
    if options.chooses_bits:
        with stage("choose bits"):
            outcome = quantizer.narrow(
                calibration, coloring, job.costs, partial(colored, job, entry)
            )
    else:
        with stage("check"):
            outcome = quantizer.check(calibration, coloring)
    if not job.config.has_real_data:
        origin = "example inputs alone" if job.config.calibration is None else "random numbers"
        job.warn_of_made_up_data(f"no calibration data was given, so ranges come from {origin}")
    job.warnings += quantizer.warnings(outcome)
    entry.coloring, entry.quantization = outcome.coloring, outcome.quantization
    entry.took_effect = quantizer.report(outcome)


def share_quantization(job: Job, entry: EntryPoint) -> None:
    """Give each node and value the bits, encodings and weights of its calibrated twin."""
    if (other := entry.quantized_like) is None or (source := other.quantization) is None:
        return
    originals = entry.twins(other)
    twins = dict(zip(entry.program.graph.inputs, other.program.graph.inputs, strict=False))
    for ours, theirs in originals.items():
        twins.update(zip(ours.results, theirs.results, strict=True))
        for own, smoothed in zip(ours.operands, theirs.operands, strict=False):
            own.data = smoothed.data if isinstance(smoothed.data, Derived) else own.data

    def of_twins(theirs: Mapping[Value, T]) -> dict[Value, T]:
        return {value: theirs[twin] for value, twin in twins.items() if twin in theirs}

    bits = of_twins(other.coloring.precisions.activation_bits)
    if bits != entry.coloring.precisions.activation_bits:
        # `auto` has narrowed some. The nodes stay where they are, and are priced again.
        entry.placed_like, entry.taken_bytes = other, ()
        entry.coloring = colored(
            job, entry, replace(entry.coloring.precisions, activation_bits=bits)
        )
    entry.took_effect = other.took_effect
    entry.quantization = Quantization(
        source.calibration,
        {node: None for node, original in originals.items() if original in source.npu_nodes},
        {node for node, original in originals.items() if original in source.tables},
        of_twins(source.encodings),
        of_twins(source.smoothed),
        originals,
    )
