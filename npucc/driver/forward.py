"""The task of a plain call: an entry point for each of its `--shapes`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from npucc.artifact.signature import Program
from npucc.driver.job import Job
from npucc.driver.shape_variants import ShapeVariants
from npucc.driver.task import EntryPoint, Task, Tracer
from npucc.quant.datasets import read_samples
from npucc.quant.samples import hold_samples
from npucc.quant.sweep import Sample
from npucc_ir.diagnostics import Code, error


class ForwardTask(Task):
    def __init__(self, job: Job, trace: Tracer) -> None:
        self._job, source = job, job.source
        self._variants = ShapeVariants(source, job.config.shapes)
        programs = {name: trace(self._variants.call(name)) for name in self._variants}
        if len(programs) > 1 and any(program.signature.state for program in programs.values()):
            message = "the model has state, which the variants of --shapes can't share"
            raise error(Code.BAD_OPTION, message)
        self.entry_points = [
            EntryPoint(name, p, partial(self._samples, name, p), may_smooth=len(programs) == 1)
            for name, p in programs.items()
        ]

    @cached_property
    def _data(self) -> Iterable[Any]:
        source = self._job.source
        data = read_samples(self._job.config.calibration, source.example, source.preprocessor)
        return list(data) if len(self.entry_points) > 1 else data

    def _samples(self, name: str, program: Program) -> Sequence[Sample]:
        job, fitted = self._job, partial(self._variants.fitted, name)
        data = job.progress.track(self._data, "read samples")
        return hold_samples(program, job.source.example, data, job.resources, fitted)
