"""One floating-point kernel for each op of the IR."""

from npucc.interp.kernels import attention, elementwise, host, layout, matrix, reduction, spatial
from npucc.interp.kernels.registry import run_kernel

__all__ = [
    "attention",
    "elementwise",
    "host",
    "layout",
    "matrix",
    "reduction",
    "run_kernel",
    "spatial",
]
