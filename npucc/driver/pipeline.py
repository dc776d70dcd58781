"""The one pipeline: capture, fold, color, calibrate, quantize, write."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch

from npucc.artifact.container import ArtifactFile
from npucc.core.report import Report
from npucc.driver.shape_variants import ShapeVariants
from npucc.driver.stages import Job, Stages
from npucc.frontend.nir.stored_graph import StoredGraph
from npucc.hf.preprocess import Preprocessor
from npucc.quant.datasets import read_samples
from npucc.quant.resources import single_threaded_kernels
from npucc.quant.samples import hold_samples
from npucc_ir.diagnostics import Code, error

Result = tuple[Report, ArtifactFile | None]


def run(job: Job) -> Result:
    """Also for a caller who is inside `with torch.device("meta")`."""
    is_on_cpu = torch.get_default_device().type == "cpu"
    with (
        nullcontext() if is_on_cpu else torch.device("cpu"),
        single_threaded_kernels(),
        ExitStack() as cleanup,
    ):
        stages = Stages(job, cleanup)
        if job.source.generates:
            from npucc.driver.generate.entry_points import build

            return build(stages)
        return _forward(stages)


def _forward(stages: Stages) -> Result:
    """A dry run stops after coloring, up to which no weight's value is read."""
    source, config = stages.job.source, stages.job.config
    example = source.example
    if isinstance(source.model, StoredGraph) and not config.dry_run:
        source.model.parsed.require_values()
    variants = ShapeVariants(example, [source.completed(each) for each in config.shapes])

    programs = {name: stages.program(*variants.call(name, len(source.args))) for name in variants}
    if len(programs) > 1 and any(program.signature.state for program in programs.values()):
        raise error(
            Code.BAD_OPTION, "the model has state, which the variants of --shapes can't share"
        )
    stages.survey([program.graph for program in programs.values()])
    entries = {name: stages.color(program) for name, program in programs.items()}
    if config.dry_run:
        return next(iter(stages.reports(entries).values())), None

    given: Any = read_samples(config.calibration, example, Preprocessor(source.model))
    given = list(given) if len(entries) > 1 else given
    for name, entry in entries.items():
        if entry.needs_calibration:
            shown = stages.job.progress.track(given, "read samples")
            samples = hold_samples(
                entry.program, example, shown, stages.resources, partial(variants.fitted, name)
            )
            entries[name] = stages.quantize(entry, samples, has_variants=len(entries) > 1)
    reports = stages.reports(entries)
    return next(iter(reports.values())), stages.write(entries, reports, {})
