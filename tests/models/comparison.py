"""Compiles a model that takes keyword arguments, and compares the artifact with it."""

import copy

import torch

import npucc
from support import assert_same, codes


def compiled(model, inputs, **options):
    artifact = npucc.compile(model, kwargs=inputs, quant="none", allocator="greedy", **options)
    assert "W103" not in codes(artifact.report), artifact.report.diagnostics
    assert artifact.report.summary.npu_mac_share == 1
    return artifact


def assert_agrees(artifact, model, inputs, tolerance=1e-4):
    actual = artifact(**copy.deepcopy(inputs))
    with torch.no_grad():
        assert_same(actual, model(**copy.deepcopy(inputs)), tolerance)


def opaque_inside_blocks(artifact):
    blocks = (
        node for node in artifact.report.nodes if {"layers", "blocks"} & {*node.module.split(".")}
    )
    return [node.op for node in blocks if "::" in node.op]
