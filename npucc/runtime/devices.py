"""The host and the simulated NPU. Each has its own memory, so a missing transfer shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.runtime.arena import Arena
from npucc.runtime.integer_ops import look_up, run_in_integers
from npucc.runtime.integer_weight import IntegerWeight
from npucc.runtime.kernels import run_kernel
from npucc.runtime.kernels.host import GuardError
from npucc.runtime.quantized import Quantized, quantize
from npucc.runtime.torch_types import TORCH_DTYPES
from npucc_ir.diagnostics import Code, NpuccError, Place, describe, error, location
from npucc_ir.graph import Node, Value, ancestors


class Device:
    """Computes in the graph's own types, and keeps tensors wherever torch puts them: the host."""

    def __init__(self, constant: Callable[[Node, int], Any]) -> None:
        self._constant = constant
        self.memory: dict[Value, Any] = {}

    def store(self, value: Value, tensor: Tensor) -> None:
        self._keep(value, tensor)

    def fetch(self, value: Value) -> Tensor:
        tensor: Tensor = self.memory[value]
        return tensor

    def run(self, node: Node) -> None:
        operands = [
            self._constant(node, index) if value.is_constant else self.memory[value]
            for index, value in enumerate(node.operands)
        ]
        with diagnosing(node):
            results = self._compute(node, operands)
        for value, result in zip(node.results, results, strict=True):
            self._keep(value, result)

    def _keep(self, value: Value, held: Any) -> None:
        self.memory[value] = held

    def _compute(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        if operands and isinstance(operands[0], IntegerWeight):
            return (look_up(node, *operands),)
        return run_kernel(node.op, operands)


class Npu(Device):
    """Keeps its tensors in an arena. As it is, it is the chip of an artifact left unquantized."""

    def __init__(self, constant: Callable[[Node, int], Any], arena: Arena) -> None:
        super().__init__(constant)
        self._arena = arena

    def fetch(self, value: Value) -> Tensor:
        held = self.memory[value]
        if isinstance(held, Quantized):
            return held.real().to(TORCH_DTYPES[value.dtype])
        return super().fetch(value).clone()  # its slot will be reused

    def _keep(self, value: Value, held: Quantized | Tensor) -> None:
        if isinstance(held, Quantized):
            self.memory[value] = held._replace(codes=self._arena.put(value.name, held.codes))
        else:
            self.memory[value] = self._arena.put(value.name, held)


class IntegerNpu(Npu):
    """Holds every float tensor as integer codes."""

    def __init__(
        self, constant: Callable[[Node, int], Any], arena: Arena, encodings: Mapping[str, Encoding]
    ) -> None:
        super().__init__(constant, arena)
        self._encodings = encodings

    def store(self, value: Value, tensor: Tensor) -> None:
        if value.dtype.is_float and tensor.isnan().any():
            message = f"{value.name} holds NaN, which the NPU's integers can't"
            raise error(
                Code.BAD_INPUT, message, help="check the inputs, or compile with --quant none"
            )
        self._keep(value, self._encoded(value, tensor))

    def _encoded(self, value: Value, tensor: Tensor) -> Quantized | Tensor:
        return quantize(tensor, self._encodings[value.name]) if value.dtype.is_float else tensor

    def _compute(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        return run_in_integers(
            node.op, operands, [self._encodings.get(v.name) for v in node.results]
        )


@contextmanager
def diagnosing(node: Node) -> Iterator[None]:
    """Whatever running `node` raises becomes an error that names it."""
    try:
        yield
    except GuardError as failure:
        raise _guard_failure(node, failure) from None
    except NpuccError:
        raise
    except Exception as failure:
        message = f"{node.op.label} failed on these inputs with {describe(failure)}"
        raise error(Code.KERNEL_FAILED, message, places=[Place.of(node)]) from failure


def _guard_failure(node: Node, failure: GuardError) -> NpuccError:
    inputs = [v.name for v in ancestors(node.operands) if not v.producer and not v.is_constant]
    site = node.origin.site
    return error(
        Code.GUARD_FAILED,
        f"the artifact was not compiled for this {' and '.join(inputs) or 'call'}: Python used a"
        f" value that depends on it, in {location(site.module, site.source)}; {failure}",
        places=[Place.of(node)],
        help="compile the model again with inputs like these",
    )
