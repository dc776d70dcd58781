"""Holds calibration samples as a graph's inputs, with the state that they will have in use."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from npucc.artifact.signature import Program
from npucc.data.calls import Variant
from npucc.data.items import Item
from npucc.data.preprocessor import Preprocessor
from npucc.interp.const_eval import evaluate
from npucc.quant.feedback import Loop, feedback_loops
from npucc.quant.float_binding import bind_float
from npucc.quant.held_out import affordable_calls
from npucc.quant.resources import Resources, Spillable
from npucc.quant.sweep import Sample, sweep
from npucc_ir.diagnostics import Code, Diagnostic, NpuccError, count, diagnostic, error

STREAM_STEPS = 64
_DIVERGED = 1e3  # a state that grows so many times over is none


class Samples(NamedTuple):
    all: Sequence[Sample]
    loops: Sequence[Loop] = ()  # the state that is fed back
    warnings: Sequence[Diagnostic] = ()
    noun: str = "calibration sample"  # what a message calls one


def hold_samples(
    program: Program,
    items: Iterable[Item],
    resources: Resources,
    variant: Variant | None = None,
    preprocessor: Preprocessor | None = None,
    is_made_up: bool = False,
) -> Samples:
    """Check and hold samples, in a seeded order so that the first few stand for all."""
    is_called = variant is not None  # by the user, who may feed state back
    variant = variant or Variant("", program.signature, program.graph.inputs)
    state = [resources.hold(evaluate(value)) for value in program.initial_state]
    samples = []
    for name, tensors, kept in _flat(items, variant, preprocessor or Preprocessor()):
        # A copy, since an iterator may fill one tensor again and again.
        samples.append(Sample(name, [*(resources.hold(t.clone()) for t in tensors), *state], kept))
        if state:  # it carries over from one sample to the next, as it does in use
            outputs = float_outputs(program, samples[-1], resources)
            state = [outputs[write.output] for write in program.signature.state]
    if not samples:
        raise error(Code.BAD_CALIBRATION, "the calibration data holds no sample")
    loops, warnings = feedback_loops(program) if is_called else [], []
    own = {write.input for write in program.signature.state}
    idle = [e for e in loops if e.input not in own and _is_idle(e, samples, is_made_up)]
    if idle and (stream := _stream(program, samples, idle, resources)):
        samples, warnings = stream, [_stream_warning(program, idle, len(stream))]
    else:
        idle = []
    loops = [
        loop
        for loop in loops
        if loop.is_evident or loop in idle or _is_handed_on(program, loop, samples, resources)
    ]
    random.Random(0).shuffle(samples)
    return Samples(samples, loops, warnings)


def _flat(
    items: Iterable[Item], variant: Variant, preprocessor: Preprocessor
) -> Iterator[tuple[str, list[Tensor], tuple[float, float]]]:
    with as_calibration():
        prepared = (
            e for item in items for e in variant.samples(item, preprocessor, is_capped=True)
        )
        for name, piece in ((each.name, piece) for each in prepared for piece in each.pieces):
            tensors = variant.flat(piece)
            for value, tensor in zip(variant.inputs, tensors, strict=False):
                if tensor.is_meta:
                    raise error(
                        Code.NO_WEIGHTS, f"input {value.name} has no data", help="use --dry-run"
                    )
                if tensor.isnan().any():
                    raise error(Code.BAD_INPUT, f"{name}: input {value.name} holds NaN")
            yield name, tensors, piece.kept


@contextmanager
def as_calibration() -> Iterator[None]:
    """Report bad data as bad calibration data."""
    try:
        yield
    except NpuccError as failure:
        if (cause := failure.diagnostics[0]).code != Code.BAD_INPUT:
            raise
        message = f"in the calibration data, {cause.message}"
        raise error(Code.BAD_CALIBRATION, message, help=cause.help) from failure


def _is_idle(loop: Loop, samples: Sequence[Sample], is_made_up: bool) -> bool:
    """Whether the samples never show a state other than the first."""
    first, *rest = (sample.inputs[loop.input] for sample in samples)
    is_constant = all(torch.equal(first.get(), held.get()) for held in rest)
    if is_constant and not first.get().any():
        return True
    return loop.is_evident and (is_made_up or (is_constant and bool(rest)))


def _is_handed_on(
    program: Program, loop: Loop, samples: Sequence[Sample], resources: Resources
) -> bool:
    """Whether some sample's input is what the first sample's call returns."""
    left = float_outputs(program, samples[0], resources)[loop.output].get()
    taken = (sample.inputs[loop.input].get() for sample in samples[1:])
    return any((state - left).norm() < 1e-3 * left.norm() for state in taken)


def _stream(
    program: Program, samples: Sequence[Sample], loops: Sequence[Loop], resources: Resources
) -> list[Sample]:
    """Run the samples one after another, each on the last one's state. Empty if that diverges."""
    steps = max(len(samples), min(STREAM_STEPS, affordable_calls(program.graph)))
    stream: list[Sample] = []
    state: dict[int, Spillable] = {}
    peaks = []
    for name, inputs, kept in itertools.islice(itertools.cycle(samples), steps):
        stream.append(Sample(name, [state.get(n, held) for n, held in enumerate(inputs)], kept))
        outputs = float_outputs(program, stream[-1], resources)
        state = {loop.input: outputs[loop.output] for loop in loops}
        peaks.append(max(float(held.get().norm(math.inf)) for held in state.values()))
        if not peaks[-1] <= _DIVERGED * max(peaks[0], 1):
            return []
    return stream


def _stream_warning(program: Program, loops: Sequence[Loop], steps: int) -> Diagnostic:
    names = ", ".join(program.graph.inputs[loop.input].name for loop in loops[::-1])
    message = (
        f"the data holds no real state for {names}, which an output mirrors; so the samples were"
        f" run as one stream of {count(steps, 'step')}, each on the state that the last left"
    )
    help = "a longer stream may reach further; samples from a real one take its place"
    return diagnostic(Code.STATE_ROLLED_OUT, message, help=help)


def float_outputs(program: Program, sample: Sample, resources: Resources) -> list[Spillable]:
    outputs = program.graph.outputs
    found = {value: resources.hold(evaluate(value)) for value in outputs if value.is_constant}
    for _, new, live in sweep(
        program.graph, [sample], partial(bind_float, resources=resources), resources
    ):
        found |= {value: live[value][0] for value in new if value.output_slots}
    return [found[value] for value in outputs]
