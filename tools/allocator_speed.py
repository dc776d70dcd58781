"""Times coloring beside PyTorch's two partitioners, and the whole pipeline as graphs grow.

    python tools/allocator_speed.py peers
    python tools/allocator_speed.py scaling|scaling-meta [NODES...]

The model is a narrow Llama of as many layers as give the wanted number of nodes. It has
weights, except in `scaling-meta`.
"""

from __future__ import annotations

import contextlib
import io
import signal
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import fx
from torch.fx.passes import operator_support, splitter_base
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

import networks
import npucc
from npucc.color.coloring import color
from npucc.color.precision import PrecisionPlan
from npucc.options.compile import Options
from npucc_targets.loading import load_target
from npucc_targets.schema import Target

_PATIENCE = 30  # seconds of processor time for one run of a peer


def _llama(layers: int) -> networks.Example:
    return networks.llama(layers, 64, 128, 8, 16, vocab_size=256, num_key_value_heads=2)


def _layers_for(nodes: int, target: Target) -> int:
    """`nodes` counts them as they are imported, before any fold."""
    one, two = (len(networks.graph_of(partial(_llama, n), target, False).nodes) for n in (1, 2))
    return round((nodes - one) / (two - one)) + 1


def _seconds(run: Callable[[], object], repeats: int) -> float:
    """The least processor time, which other work on the machine disturbs little."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        run()
        times.append(time.process_time() - started)
    return min(times)


def peers(nodes: int = 4000) -> None:
    """The peers get torch.export's graph of the model, and npucc its own with no fold applied."""
    target, options = load_target("aries-rb"), Options()
    build = partial(_llama, _layers_for(nodes, target))
    graph = networks.graph_of(build, target, folded=False)
    costs, precisions = options.cost_model(target), PrecisionPlan(options.precision)
    ours = _seconds(lambda: color(graph, costs, options, precisions, lambda _: True), 5)
    print(f"npucc, with memory plan and checker, {len(graph.nodes):,} nodes: {ours:.3f} s")

    model, inputs = build()
    exported = torch.export.export(model.eval(), (), inputs).module(check_guards=False)
    module = fx.GraphModule(exported, exported.graph)
    module.graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    calls = sum(node.op == "call_function" for node in module.graph.nodes)
    refused = {node.op.stem for node in graph.nodes if target.refusals(node)}
    support = operator_support.create_op_support(
        lambda _, node: (
            node.op == "call_function" and refused.isdisjoint(str(node.target).split("."))
        )
    )

    def split() -> None:
        settings = splitter_base._SplitterSettingBase(allow_non_tensor=True)
        with contextlib.redirect_stdout(io.StringIO()), torch.no_grad():
            splitter = splitter_base._SplitterBase(module, list(inputs.values()), support, settings)
            splitter.put_nodes_into_subgraphs()  # placement alone, without rewriting the module

    def partition() -> None:
        CapabilityBasedPartitioner(module, support, True).propose_partitions()

    print(f"torch.export's graph of the same model has {calls:,} calls")
    _compare("splitter_base", split, ours)
    _compare("CapabilityBasedPartitioner", partition, ours)


def _compare(name: str, run: Callable[[], None], ours: float) -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _PATIENCE)
    try:
        theirs = _seconds(run, 1)
        theirs = min(theirs, _seconds(run, 2)) if theirs < _PATIENCE / 10 else theirs
        print(f"{name}: {theirs:.2f} s, {theirs / ours:.1f} times as long", flush=True)
    except TimeoutError:
        print(f"{name}: stopped after {_PATIENCE} s, over {_PATIENCE / ours:.0f} times as long")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def scaling(device: str, *sizes: int) -> None:
    target, before = load_target("aries-rb"), None
    for nodes in sizes or (1000, 10_000, 100_000):
        with torch.device(device):
            model, inputs = _llama(_layers_for(nodes, target))
        dry_run = partial(npucc.compile, model.eval(), kwargs=inputs, dry_run=True)
        seconds = _seconds(dry_run, 1 if nodes > 20_000 else 3)
        growth = f", {seconds / before:.1f} times the last" if before else ""
        print(f"{nodes:,} nodes: {seconds:.2f} s{growth}", flush=True)
        before = seconds


if __name__ == "__main__":
    benchmarks: dict[str, Callable[..., None]] = {
        "peers": peers,
        "scaling": partial(scaling, "cpu"),
        "scaling-meta": partial(scaling, "meta"),
    }
    benchmarks[sys.argv[1]](*map(int, sys.argv[2:]))
