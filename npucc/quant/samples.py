"""Checks calibration samples against the example inputs, and flattens them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from npucc.artifact.signature import Signature, name_arguments
from npucc.progress import Progress
from npucc.quant.calibration import about_sample
from npucc.runtime.calls import flat_inputs, from_file_arrays
from npucc_ir.diagnostics import Code, NpuccError, error
from npucc_ir.graph import Value


class FileSample(NamedTuple):
    """Arrays by input name, from a file. If `partial`, other inputs are the example's."""

    name: str
    arrays: Mapping[str, Tensor]
    partial: bool = False


def flat_samples(
    signature: Signature,
    inputs: Sequence[Value],
    example_args: Sequence[Any],
    example_kwargs: Mapping[str, Any],
    samples: Iterable[Any] | None,
    progress: Progress,
) -> Iterator[tuple[str, list[Tensor]]]:
    """Each sample's name and tensors. A tuple is positional arguments, and a mapping keywords."""
    example = name_arguments(signature.positional, example_args, example_kwargs)
    if isinstance(samples, Tensor | Mapping):
        samples = [samples]
    is_empty = True
    for number, sample in enumerate(
        progress.track([example] if samples is None else samples, "calibrate")
    ):
        name = f"file {sample.name}" if isinstance(sample, FileSample) else f"sample {number}"
        try:
            tensors = flat_inputs(signature, inputs, _arguments(signature, inputs, example, sample))
        except NpuccError as failure:
            raise about_sample(name, failure) from failure
        for value, tensor in zip(inputs, tensors, strict=False):
            if tensor.is_meta:
                raise error(
                    Code.NO_WEIGHTS, f"input {value.name} has no data", help="use --dry-run"
                )
            if tensor.isnan().any():
                raise error(
                    Code.BAD_CALIBRATION, f"calibration {name}: input {value.name} holds NaN"
                )
        is_empty = False
        yield name, tensors
    if is_empty:
        raise error(Code.BAD_CALIBRATION, "the calibration data holds no sample")


def _arguments(
    signature: Signature, inputs: Sequence[Value], example: Mapping[str, Any], sample: Any
) -> Mapping[str, Any]:
    if isinstance(sample, FileSample):
        if sample.partial:
            return {name: sample.arrays.get(name, given) for name, given in example.items()}
        return from_file_arrays(signature, inputs, sample.arrays)
    if isinstance(sample, Mapping):
        return sample
    # A sample may be positional though the example was given by keyword.
    args = sample if isinstance(sample, tuple | list) else (sample,)
    return name_arguments(signature.positional, args, {})
