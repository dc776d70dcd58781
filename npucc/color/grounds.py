"""What a graph can be colored again from. It loads no solver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from npucc.artifact.coloring_inputs import ColoringInputs
from npucc.options.compile import Options
from npucc_ir.graph import Graph
from npucc_targets.schema import Target


class Grounds(NamedTuple):
    graph: Graph
    target: Target
    options: Options  # with every switch decided
    inputs: ColoringInputs
    assumed: Sequence[str] = ()  # selectors of the nodes that the NPU is taken to run
