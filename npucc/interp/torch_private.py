"""Every private API of torch that npucc uses. After an upgrade of torch, look here first.

Capture needs them because the public ones can't stand in for a tensor below autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

from npucc_ir.types import Shape

COMPOSITE = "CompositeImplicitAutograd"  # the key of a kernel that only calls other operators
SET_DATA = vars(torch._C.TensorBase)["data"].__set__
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def opname(operator: OpOverload) -> str:
    return operator._opname


def schema(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def operator_name(operator: OpOverload) -> str:
    """An overload's full name, such as `aten::add.Tensor`."""
    return f"{operator._schema.name}.{operator._overloadname}"


def is_dispatched(operator: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel(operator.name())


def has_kernel(operator: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decomposed(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def tensor_without_data(
    cls: type[Tensor], dtype: torch.dtype, shape: Shape, strides: Shape, offset: int
) -> Any:
    tensor = Tensor._make_wrapper_subclass(
        cls, shape, strides, offset, dtype=dtype, device=torch.device("cpu")
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # C++ would follow a null pointer
    return tensor


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """A module's own parameters and buffers, and the buffers that its checkpoint leaves out."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def mark_parameter(tensor: Any, is_parameter: bool) -> None:
    tensor._is_param = is_parameter


def onednn_layout(packed: Tensor) -> bytes:
    return bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy())


def packed_convolution(
    weight: Tensor, bias: Tensor | None, shape: Sequence[int], window: Sequence[Any]
) -> Callable[[Tensor], Tensor]:
    """A float32 2-D convolution whose weight oneDNN has laid out once, for inputs of this shape.

    `window` has its padding, stride, dilation and groups. The result has its channels last.
    """
    mkldnn = torch.ops.mkldnn
    packed = mkldnn._reorder_convolution_weight(weight, *window, shape)

    def convolve(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        result: Tensor = mkldnn._convolution_pointwise.default(
            x, packed, bias, *window, "none", [], ""
        )
        return result

    return convolve


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` in float32 by oneDNN. Torch's own choice is MKL, at half the speed on AMD CPUs."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


def current_mode() -> Any:
    """The dispatch mode that calls go to now, if any."""
    return _get_current_dispatch_mode()


def symbolic(number: Any) -> Any:
    """Wrap an object with the methods of torch's `SymNode` as a SymInt, SymFloat or SymBool."""
    from torch.fx.experimental.sym_node import wrap_node  # its import gives those their operators

    return wrap_node(number)


def with_unknown_extents(operator: OpOverload, args: Any, kwargs: Any, size: int) -> Any:
    """The results for meta tensors, with `size` for each extent that only the data would tell."""
    from torch._subclasses.fake_tensor import FakeTensorMode  # SymPy is slow to import
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def fake(x: Any) -> Any:
        return torch.empty(x.shape, dtype=x.dtype, device="cpu") if isinstance(x, Tensor) else x

    def sized(extent: Any) -> int:
        if isinstance(extent, int):
            return extent
        return int(extent.node.expr.subs(dict.fromkeys(extent.node.expr.free_symbols, size)))

    def meta(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return torch.empty([*map(sized, x.shape)], dtype=x.dtype, device="meta")

    with FakeTensorMode(shape_env=ShapeEnv()):
        results = operator(*tree_map(fake, args), **tree_map(fake, kwargs))
    return tree_map(meta, results)


def shares_storage(a: Tensor, b: Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


@contextmanager
def outside_capture() -> Iterator[None]:
    with _disable_current_modes(), DisableTorchFunction():
        yield


@contextmanager
def capturing() -> Iterator[None]:
    # Libraries skip their data-dependent shortcuts, such as dropping an all-ones mask, while
    # `torch.compiler.is_compiling()`. There is no public way to set it.
    was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        # In inference mode `linear`, SDPA and `gru` arrive whole. Autograd's view tracking must be
        # off as well, or it would tie stand-ins to the caller's tensors.
        with (
            torch.inference_mode(),
            torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.ADInplaceOrView)),
            torch.random.fork_rng(devices=[]),
            torch.compiler.set_stance("force_eager"),  # for compiled parts, and `torch.cond`
            optimized_execution(False),  # a fused script would go round the dispatcher
        ):
            yield
    finally:
        torch.compiler._is_compiling_flag = was_compiling
