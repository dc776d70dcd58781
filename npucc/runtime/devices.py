"""The host and the simulated NPU. Each has its own memory, so a missing transfer shows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from npucc.artifact.manifest import Encoding
from npucc.interp.integer_ops import look_up, run_in_integers
from npucc.interp.integer_weight import IntegerWeight
from npucc.interp.kernels import run_kernel
from npucc.interp.kernels.host import GuardError
from npucc.interp.quantized import CODE_DTYPES, Quantized, rounded
from npucc.interp.torch_types import TORCH_DTYPES
from npucc.runtime.arena import Arena
from npucc_ir.diagnostics import Code, NpuccError, Place, describe, error, location
from npucc_ir.graph import Node, Value, ancestors

Kernel = Callable[[Sequence[Any]], Sequence[Any]]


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

    def bind(self, node: Node) -> Callable[[], None]:
        """What runs `node`, with all that stays the same from call to call looked up."""
        constants = [
            self._constant(node, n) if v.is_constant else None for n, v in enumerate(node.operands)
        ]
        variables = [(n, v) for n, v in enumerate(node.operands) if not v.is_constant]
        compute, memory, keep = self._kernel(node, constants), self.memory, self._keep

        def run() -> None:
            operands = constants.copy()
            for index, value in variables:
                operands[index] = memory[value]
            for value, result in zip(node.results, compute(operands), strict=True):
                keep(value, result)

        return run

    def _keep(self, value: Value, held: Any) -> None:
        self.memory[value] = held

    def _kernel(self, node: Node, constants: Sequence[Any]) -> Kernel:
        if constants and isinstance(constants[0], IntegerWeight):
            return lambda operands: (look_up(node, *operands),)
        return partial(run_kernel, node.op)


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
            codes = self._arena.put(value.name, held.codes, CODE_DTYPES[held.encoding.bits])
            self.memory[value] = Quantized(codes, held.encoding, held.row_scales)
        else:
            self.memory[value] = self._arena.put(value.name, held, held.dtype)


class IntegerNpu(Npu):
    """Holds every float tensor as integer codes."""

    def __init__(
        self, constant: Callable[[Node, int], Any], arena: Arena, encodings: Mapping[str, Encoding]
    ) -> None:
        super().__init__(constant, arena)
        alike: dict[Encoding, Encoding] = {}  # one object for equal ones, which compares at once
        self._encodings = {name: alike.setdefault(each, each) for name, each in encodings.items()}

    def store(self, value: Value, tensor: Tensor) -> None:
        if value.dtype.is_float and tensor.isnan().any():
            message = f"{value.name} holds NaN, which the NPU's integers can't"
            raise error(
                Code.BAD_INPUT, message, help="check the inputs, or compile with --quant none"
            )
        self._keep(value, self._encoded(value, tensor))

    def _encoded(self, value: Value, tensor: Tensor) -> Quantized | Tensor:
        return rounded(tensor, self._encodings[value.name]) if value.dtype.is_float else tensor

    def _kernel(self, node: Node, constants: Sequence[Any]) -> Kernel:
        encodings = [self._encodings.get(value.name) for value in node.results]
        return lambda operands: run_in_integers(node.op, operands, encodings)


def diagnosed(node: Node, failure: Exception) -> NpuccError:
    """Whatever running `node` raised, as an error that names it."""
    if isinstance(failure, GuardError):
        return _guard_failure(node, failure)
    if isinstance(failure, NpuccError):
        return failure
    message = f"{node.op.label} failed on these inputs with {describe(failure)}"
    return error(Code.KERNEL_FAILED, message, places=[Place.of(node)])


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
