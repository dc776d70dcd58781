"""Verifies a plain call: the outputs decide, and the nodes say where an error comes from."""

from __future__ import annotations

from npucc.api import Artifact
from npucc.artifact.container import ArtifactFile
from npucc.artifact.signature import name_arguments
from npucc.debug.verify.localize import Localizer, fold_fault
from npucc.debug.verify.outputs import (
    OTHER_SOURCE,
    OutputChecker,
    check_outputs,
    mismatch,
    simulated,
)
from npucc.debug.verify.reference import Reference
from npucc.debug.verify.replay import Replay, Run
from npucc.debug.verify.results import Fault, NodeCheck, Verification
from npucc.frontend.sources.base import Call, Source
from npucc.interp.calls import flat_inputs
from npucc.quant.resources import open_resources
from npucc_ir.diagnostics import Code, Place, diagnostic, error

_HELD_BYTES = 2 << 30  # of the model's tensors; the rest wait on disk


def verify(artifact: Artifact, source: Source, tolerance: float | None = None) -> Verification:
    checker, is_cut = (
        OutputChecker.of(artifact.report, tolerance),
        bool(artifact._file.manifest.options.outputs),
    )
    # Capture comes first: the eager call may change the model's state.
    captured, _ = source.capture(Call(source.args, source.kwargs))
    arguments = name_arguments(captured.signature.positional, source.args, source.kwargs)
    inputs = flat_inputs(captured.signature, captured.graph.inputs, arguments)
    reference = Reference(captured, artifact._file)
    entries = map(artifact._file.entry, artifact._file.entry_names)
    file = next((each for each in entries if reference.is_graph_of(each.graph)), None)
    if file is None:
        message = "the model folds to another graph than the artifact's"
        if is_cut:
            raise error(Code.MISMATCH, message, help=OTHER_SOURCE)
        outputs = check_outputs(artifact, source, tolerance)
        note = diagnostic(Code.OUTPUTS_ONLY, f"{message}, so only the outputs are compared")
        failure = mismatch(outputs, OTHER_SOURCE)
        return Verification(passed=not failure, outputs=outputs, diagnostics=[note, *failure])

    with open_resources(_HELD_BYTES, 1, "cpu", None) as resources:

        def without(rule: str) -> Reference:
            other = Reference(captured, file, [rule])
            other.run(inputs, resources)
            return other

        reference.run(inputs, resources)
        replay = Replay(file, reference, reference.sample(inputs, resources), resources)
        if is_cut:
            outputs = checker.checks(simulated(artifact, source), reference.results())
        else:
            outputs = check_outputs(artifact, source, tolerance)
        run, fault = replay.run({}), None
        if not (passed := all(check.passed for check in outputs)):
            fault = fold_fault(reference, without) or Localizer(replay, reference, checker).fault(
                run
            )
    places = [
        Place.of(node, [("cause", f"{fault.cause}: {fault.text}")])
        for node in file.graph.nodes
        if fault and node.name == fault.node
    ]
    return Verification(
        passed=passed,
        outputs=outputs,
        fault=fault,
        nodes=_node_checks(file, reference, run),
        diagnostics=mismatch(outputs, _help(fault), places),
    )


def _node_checks(file: ArtifactFile, reference: Reference, run: Run) -> list[NodeCheck]:
    checks = []
    for node, placed in zip(file.graph.nodes, file.report.nodes, strict=True):
        if node.results:
            worst = max(node.results, key=lambda value: run.agreements[value].weighted_error)
            checks.append(
                NodeCheck(
                    **dict(run.agreements[worst]),
                    **placed.model_dump(include={"name", "op", "module", "source", "device"}),
                    bits=placed.bits if file.manifest.encodings else "",
                    added_error=run.added[node],
                    fold_error=reference.fold_errors.get(worst.name),
                )
            )
    return checks


def _help(fault: Fault | None) -> str:
    if fault is None:
        return (
            "the artifact matches the captured graph in 32 bits, and eager PyTorch doesn't: the"
            " model may be random, or sensitive to its own narrow float type"
        )
    flags = " ".join(fault.flags)
    if fault.is_mended:
        return f"compile with {flags}; simulated so, the error is {fault.error_with_flags:.3g}"
    tried = "no few nodes are to blame"
    if flags:
        tried = f"{flags} lowers the simulated error only to {fault.error_with_flags:.3g}"
    return {
        "folding": "this is a fault in npucc; `npucc reduce --mismatch --quant none` isolates it",
        "weights": OTHER_SOURCE,
        "calibration": "compile with --calibration data that is like these inputs",
        "quantization": f"{tried}; use a wider --quant, or more --calibration data like these",
    }[fault.cause]
