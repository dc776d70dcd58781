"""Shrinks every causal-LM, masked-LM and image-classification architecture of the installed
Transformers, compiles it unquantized with the greedy allocator, and compares it on a fresh input.

    python tools/architecture_sweep.py [--only llama,vit] [--results FILE.jsonl]
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import resource
import signal
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from shrinking import TASKS, random_inputs, shrunken_model

import npucc
from npucc.runtime.structure import named_tensors
from npucc_ir.diagnostics import describe

_TOLERANCE = 1e-3  # of the largest logit; only the order of float32 operations may differ
_SECONDS = 120
_ADDRESS_SPACE_BYTES = 16 << 30


@dataclass
class Outcome:
    task: str
    architecture: str
    verdict: str  # right, wrong, refused, crashed, or skipped if it doesn't run eagerly
    detail: str = ""
    npu_mac_share: float = 0
    npu_segments: int = 0
    host_ops: list[str] = field(default_factory=list)
    raising_folds: list[str] = field(default_factory=list)


def try_architecture(task: str, architecture: str) -> Outcome:
    try:
        model = shrunken_model(task, architecture)
        example, fresh = (random_inputs(task, model, seed) for seed in (1, 2))
        with torch.no_grad():
            expected = named_tensors(model(**fresh))
    except Exception as failure:
        return Outcome(task, architecture, "skipped", describe(failure, 150))
    try:
        artifact = npucc.compile(model, kwargs=example, quant="none", allocator="greedy")
        actual = named_tensors(artifact(**fresh))
    except npucc.NpuccError as failure:
        return Outcome(task, architecture, "refused", failure.diagnostics[0].message[:400])
    except Exception as failure:
        return Outcome(task, architecture, "crashed", describe(failure))
    wrong = [name for name in expected if not _agrees(actual.get(name), expected[name])]
    report = artifact.report
    return Outcome(
        task,
        architecture,
        "wrong" if wrong else "right",
        ", ".join(wrong[:3]),
        report.summary.npu_mac_share,
        report.summary.npu_segments,
        sorted({node.op for node in report.nodes if node.device == "host"}),
        [each.message for each in report.diagnostics if each.code == "W103"][:1],
    )


def _agrees(actual: torch.Tensor | None, expected: torch.Tensor) -> bool:
    if actual is None or actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(actual, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)


def _child(task: str, architecture: str, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_ADDRESS_SPACE_BYTES, _ADDRESS_SPACE_BYTES))
    signal.alarm(_SECONDS)
    pipe.send(try_architecture(task, architecture))


def sweep(only: list[str]) -> Iterator[Outcome]:
    """Each architecture gets a forked process, so that none can take the sweep down."""
    context = multiprocessing.get_context("fork")
    for task, names in TASKS.items():
        for architecture in (name for name in names if not only or name in only):
            receiver, sender = context.Pipe(duplex=False)
            child = context.Process(target=_child, args=(task, architecture, sender))
            child.start()
            sender.close()
            try:
                yield receiver.recv()
            except EOFError:
                yield Outcome(task, architecture, "crashed", "it ran out of time or memory")
            child.join()


def summarize(outcomes: list[Outcome]) -> None:
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    eager = len(outcomes) - verdicts["skipped"]
    right = [outcome for outcome in outcomes if outcome.verdict == "right"]
    on_npu = sum(outcome.npu_mac_share > 0.99 for outcome in right)
    print(f"\ntransformers {transformers.__version__}: {dict(verdicts)}")
    print(f"right: {len(right)} of the {eager} that run eagerly ({len(right) / max(eager, 1):.1%})")
    print(f"over 99% of the MACs on the NPU: {on_npu} ({on_npu / max(eager, 1):.1%})")
    host_ops = Counter(op for outcome in right for op in outcome.host_ops)
    print("commonest host ops:", ", ".join(f"{op} {n}" for op, n in host_ops.most_common(25)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="model types, separated by commas")
    parser.add_argument("--results", type=Path, help="write each outcome here, as JSON lines")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    try_architecture("causal-lm", "llama")  # so that every child starts with the imports done

    outcomes: list[Any] = []
    for outcome in sweep(list(filter(None, arguments.only.split(",")))):
        outcomes.append(outcome)
        share = f"{outcome.npu_mac_share:7.2%} in {outcome.npu_segments}"
        remarks = " ".join([outcome.detail, *outcome.host_ops, *outcome.raising_folds])
        print(f"{outcome.verdict:8}{outcome.task:10} {outcome.architecture:28}{share}  {remarks}")
    if arguments.results:
        arguments.results.write_text("".join(json.dumps(asdict(o)) + "\n" for o in outcomes))
    summarize(outcomes)


if __name__ == "__main__":
    main()
