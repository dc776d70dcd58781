"""Times each stage before coloring on a graph, and on one with ten times the nodes.

python tools/graph_scaling.py [--nodes 100000]
"""

from __future__ import annotations

import argparse
import gc
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from npucc.fold.passes import fold
from npucc.fold.rewriter import FoldContext
from npucc.frontend.capture import capture
from npucc.frontend.importer import import_capture
from npucc_ir.text import print_graph
from npucc_ir.verifier import verify
from npucc_targets.loading import load_target

_STAGES = ("capture", "import", "fold", "verify", "print")
Shape = Callable[[Tensor, int], Tensor]


def deep(x: Tensor, nodes: int) -> Tensor:
    for _ in range(nodes // 3):
        x = x * x.sigmoid() + 0.1
    return x


def wide(x: Tensor, nodes: int) -> Tensor:
    branches = (x + offset for offset in range(nodes // 3))
    return torch.cat([each * each.sigmoid() for each in branches])


def seconds_by_stage(shape: Shape, nodes: int) -> list[float]:
    context = FoldContext(load_target("aries-rb"))
    gc.collect()
    marks = [time.process_time()]
    captured = capture(nn.Module(), (torch.ones(4),), {}, lambda x: shape(x, nodes))
    marks.append(time.process_time())
    graph = import_capture(captured).graph
    marks.append(time.process_time())
    for stage in (lambda graph: fold(graph, context), verify, print_graph):
        stage(graph)
        marks.append(time.process_time())
    return [stop - start for start, stop in pairwise(marks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000, help="in the larger graph")
    nodes = parser.parse_args().nodes
    for shape in (deep, wide):
        tenths = [seconds_by_stage(shape, nodes // 10) for _ in range(3)]
        small = [sorted(runs)[1] for runs in zip(*tenths, strict=True)]
        large = seconds_by_stage(shape, nodes)
        rows = [*zip(_STAGES, small, large, strict=True), ("all", sum(small), sum(large))]
        for stage, before, after in rows:
            print(f"{shape.__name__} {stage:8}{before:6.2f} s{after:7.2f} s{after / before:6.1f}x")


if __name__ == "__main__":
    main()
