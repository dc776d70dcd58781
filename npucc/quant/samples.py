"""Checks calibration samples against the example inputs, and holds them as the graph's inputs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npucc.artifact.signature import Program, name_arguments
from npucc.interp.calls import flat_inputs, from_file_arrays
from npucc.interp.const_eval import evaluate
from npucc.quant.float_binding import bind_float
from npucc.quant.resources import Resources, Spillable
from npucc.quant.sweep import Sample, about_sample, sweep
from npucc_ir.diagnostics import Code, NpuccError, error
from npucc_ir.graph import Value

Fitting = Callable[[Mapping[str, Any]], Mapping[str, Any]]  # gives a call a variant's shapes


class Arrays(NamedTuple):
    """Tensors by input name. If `prepared` from a picture or text, other inputs are the example's.

    Otherwise they are a file's, and may be a stack of samples or lack the batch axis.
    """

    name: str
    arrays: Mapping[str, Tensor]
    prepared: bool = False


def hold_samples(
    program: Program,
    example: Mapping[str, Any],
    given: Iterable[Any],
    resources: Resources,
    fitted: Fitting = dict,
) -> list[Sample]:
    """Check and hold samples, in a seeded order so that the first few stand for all."""
    state = [resources.hold(evaluate(value)) for value in program.initial_state]
    samples = []
    for name, tensors in _flat(program, example, given, fitted):
        for value, tensor in zip(program.graph.inputs, tensors, strict=False):
            if tensor.is_meta:
                raise error(
                    Code.NO_WEIGHTS, f"input {value.name} has no data", help="use --dry-run"
                )
            if tensor.isnan().any():
                raise error(
                    Code.BAD_CALIBRATION, f"calibration {name}: input {value.name} holds NaN"
                )
        # A copy, since an iterator may fill one tensor again and again.
        samples.append(Sample(name, [*(resources.hold(t.clone()) for t in tensors), *state]))
        if state:  # it carries over from one sample to the next, as it does in use
            outputs = float_outputs(program, samples[-1], resources)
            state = [outputs[write.output] for write in program.signature.state]
    if not samples:
        raise error(Code.BAD_CALIBRATION, "the calibration data holds no sample")
    random.Random(0).shuffle(samples)
    return samples


def float_outputs(program: Program, sample: Sample, resources: Resources) -> list[Spillable]:
    outputs = program.graph.outputs
    found = {value: resources.hold(evaluate(value)) for value in outputs if value.is_constant}
    for _, new, live in sweep(
        program.graph, [sample], partial(bind_float, resources=resources), resources
    ):
        found |= {value: live[value][0] for value in new if value.output_slots}
    return [found[value] for value in outputs]


def _flat(
    program: Program, example: Mapping[str, Any], given: Iterable[Any], fitted: Fitting
) -> Iterator[tuple[str, list[Tensor]]]:
    """Flatten each sample into the graph's inputs. A tuple is arguments, and a mapping keywords."""
    signature, inputs = program.signature, program.graph.inputs
    for number, sample in enumerate(given):
        name = sample.name if isinstance(sample, Arrays) else f"sample {number}"
        try:
            if isinstance(sample, Arrays) and sample.prepared:
                calls = [{key: sample.arrays.get(key, own) for key, own in example.items()}]
            elif isinstance(sample, Arrays):
                wanted = inputs[: len(inputs) - len(signature.state)]
                calls = [
                    from_file_arrays(signature, inputs, each)
                    for each in _unstacked(wanted, sample.arrays)
                ]
            elif isinstance(sample, Mapping):
                calls = [dict(sample)]
            else:  # positional, though the example may have been given by keyword
                calls = [
                    name_arguments(
                        signature.positional,
                        sample if isinstance(sample, tuple | list) else (sample,),
                        {},
                    )
                ]
            for call in map(fitted, calls):
                _refuse_other_layouts(inputs, call)
                yield name, flat_inputs(signature, inputs, call)
        except NpuccError as failure:
            raise about_sample(name, failure) from failure


def _unstacked(inputs: Sequence[Value], arrays: Mapping[str, Tensor]) -> list[Mapping[str, Tensor]]:
    """The samples in a file's arrays. Any that don't fit are passed on, to be refused by name."""
    shapes = {
        name: value.shape for n, value in enumerate(inputs) for name in (f"arr_{n}", value.name)
    }
    stacks = {}
    for name, array in arrays.items():
        shape = shapes.get(name, ())
        size = torch.Size(shape).numel()
        has_rows = shape and array.shape[array.dim() - len(shape) + 1 :] == shape[1:]
        fits = array.shape[1:] == shape or (
            has_rows and array.dim() in (len(shape) - 1, len(shape))
        )
        if not (fits and size and array.numel() and array.numel() % size == 0):
            return [arrays]
        stacks[name] = array.reshape(-1, *shape)
    if len({len(stack) for stack in stacks.values()}) != 1:
        return [arrays]
    return [dict(zip(stacks, parts, strict=True)) for parts in zip(*stacks.values(), strict=True)]


def _refuse_other_layouts(inputs: Sequence[Value], call: Mapping[str, Any]) -> None:
    for value in inputs:
        shape = tuple(getattr(call.get(value.name), "shape", ()))
        if (
            value.rank == 4
            and shape[-3:] != value.shape[1:]
            and shape[-3:] == (*value.shape[2:], value.shape[1])
        ):
            raise error(
                Code.BAD_INPUT,
                f"input {value.name} has shape {list(shape)}, with channels last (NHWC), and the"
                f" model takes {list(value.shape)}, with channels first (NCHW)",
            )
