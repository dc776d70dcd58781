"""Fits five figures of aries-rb to published latencies, and gives the leave-one-out error.

    python tools/fit_cost_model.py

A whole network is left out at a time, with all its core modes. Every estimate is the allocator's
own, with each legal operator on the NPU, as the vendor's compiler places them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import networks
from npucc.color.coloring import Coloring, color
from npucc.color.precision import PrecisionPlan
from npucc.core.devices import HOST
from npucc.options.compile import Options
from npucc.options.quantization import Scheme
from npucc_targets.cost import CostModel
from npucc_targets.loading import load_target
from npucc_targets.schema import Target

Vector = NDArray[np.float64]


class Published(NamedTuple):
    build: Callable[[], networks.Example]
    milliseconds: Mapping[str, float]  # by core mode
    quant: Scheme = "w8a8"


def _modes(*milliseconds: float) -> dict[str, float]:
    return dict(zip(("single", "global4", "global8"), milliseconds, strict=False))


# Batch 1 on ARIES, host overhead included. The classifiers, at 224 x 224, are from
# github.com/boryoungkim/Experiment-based-Roofline-Drawer. The decoding rates are from
# github.com/Advantech-EdgeSync-Containers/Mobilint-NPU, which states no core mode.
PUBLISHED = {
    "MobileNetV2": Published(networks.mobilenet_v2, _modes(1.73)),
    "ResNet-50": Published(networks.resnet_50, _modes(2.65, 2.22, 2.04)),
    "DenseNet-121": Published(networks.densenet_121, _modes(3.82, 2.15, 2.18)),
    "VGG-16": Published(networks.vgg_16, _modes(7.90, 6.14, 5.65)),
    "ConvNeXt-T": Published(networks.convnext_tiny, _modes(8.88, 5.03, 4.49)),
    "ViT-B/16": Published(networks.vit_base, _modes(25.44, 18.82, 12.46), "w8a16"),
    "Llama-3.2-1B": Published(partial(networks.llama, 16, 2048, 8192, 32, 1), _modes(1e3 / 30.7)),
    "Llama-3.1-8B": Published(partial(networks.llama, 32, 4096, 14336, 32, 1), _modes(1e3 / 5.8)),
}
# Round guesses. No fit starts from the target file, whose figures have seen every network.
START = {
    "vector_elements_per_cycle": 32,
    "strided_elements_per_cycle": 8,
    "serial_share": 0.25,
    "memory_gb_per_s": 50,
    "launch_us": 500,
}
_STEPS = 8
_NUDGE = 0.01
_PULL = 0.02  # towards the start, so that a figure which the data leave open stays put


class Point(NamedTuple):
    network: str
    core_mode: str
    published_ms: float
    coloring: Coloring

    def estimate_ms(self, target: Target) -> float:
        """The plan's latency with the NPU's share of it priced on `target`."""
        coloring, costs = self.coloring, CostModel(target, self.core_mode)
        problem, plan = coloring.problem, coloring.plan
        total = plan.cost_ns + plan.launches * (costs.launch_ns - problem.launch_ns)
        for node, task, device in zip(coloring.nodes, problem.tasks, plan.devices, strict=True):
            if device != HOST:
                total += costs.npu_ns(node, coloring.precisions.of(node)) - task.npu_ns
        return total / 1e6


def published_points(target: Target) -> list[Point]:
    points = []
    for name, (build, milliseconds, quant) in PUBLISHED.items():
        graph, options = networks.graph_of(build, target), Options(quant=quant, allocator="greedy")
        precisions = PrecisionPlan(options.precision)
        coloring = color(graph, options.cost_model(target), options, precisions, lambda _: True)
        points += [Point(name, mode, ms, coloring) for mode, ms in milliseconds.items()]
    return points


def _with_figures(target: Target, logarithms: Vector) -> Target:
    figures = {
        name: getattr(target.npu, name).model_copy(update={"value": float(value)})
        for name, value in zip(START, np.exp(logarithms), strict=True)
    }
    return target.model_copy(update={"npu": target.npu.model_copy(update=figures)})


def fit(target: Target, points: Sequence[Point]) -> Target:
    """Gauss-Newton on logarithms, which keeps figures positive and weighs errors as ratios."""
    start = figures = np.log(list(START.values()))

    def residuals(at: Vector) -> Vector:
        trial = _with_figures(target, at)
        ratios = [point.estimate_ms(trial) / point.published_ms for point in points]
        return np.concatenate([np.log(ratios), _PULL * (at - start)])

    for _ in range(_STEPS):
        here = residuals(figures)
        slopes = [
            (residuals(figures + step) - here) / _NUDGE for step in _NUDGE * np.eye(len(START))
        ]
        figures = figures - np.linalg.lstsq(np.transpose(slopes), here)[0].clip(-0.5, 0.5)
    return _with_figures(target, figures)


def main() -> None:
    target = load_target("aries-rb")
    points = published_points(target)
    fitted = fit(target, points)
    for name in START:
        in_file = getattr(target.npu, name).value
        print(f"{name} = {getattr(fitted.npu, name).value:.3g}  (the file has {in_file:g})")
    print("\n| network | core mode | published, ms | estimated, ms | left out, ms | error |")
    print("|---|---|--:|--:|--:|--:|")
    ratios = []
    for name in PUBLISHED:
        blind = fit(target, [point for point in points if point.network != name])
        for point in (point for point in points if point.network == name):
            ratios.append(point.estimate_ms(blind) / point.published_ms)
            print(
                f"| {name} | {point.core_mode} | {point.published_ms:.2f}"
                f" | {point.estimate_ms(target):.2f} | {point.estimate_ms(blind):.2f}"
                f" | {ratios[-1] - 1:+.0%} |"
            )
    median = np.median(np.abs(np.subtract(ratios, 1)))
    worst = max(max(ratios), 1 / min(ratios))
    print(f"\nleft out: median error {median:.1%}, worst factor {worst:.2f}")


if __name__ == "__main__":
    main()
