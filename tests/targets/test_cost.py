import pytest
import torch
from torch import nn

import npucc
from fit_cost_model import PUBLISHED
from npucc_ir.graph import Value
from npucc_ir.types import TensorType
from npucc_targets.cost import CostModel
from npucc_targets.loading import load_target


def estimate_us(model, *shape, **options):
    options |= {"allocator": "greedy", "dry_run": True}
    return (
        npucc.compile(model.eval(), (torch.zeros(shape),), **options).report.nodes[0].estimated_us
    )


def test_cores_shorten_compute_but_not_weight_traffic():
    layer, modes = nn.Linear(1024, 1024), ("single", "multi", "global4", "global8")
    single, multi, four, eight = (estimate_us(layer, 512, 1024, core_mode=mode) for mode in modes)
    assert single == multi > four > eight > single / 8
    assert len({estimate_us(layer, 1, 1024, core_mode=mode) for mode in modes}) == 1


def test_bits_cost_time():
    layer = nn.Linear(2048, 2048, bias=False)
    for rows, narrow, wide in ((512, "w8a8", "w8a16"), (1, "w4a8", "w8a8")):
        times = [estimate_us(layer, rows, 2048, quant=quant) for quant in (narrow, wide)]
        assert times[1] / times[0] == pytest.approx(2, rel=0.03)


def test_a_depthwise_convolution_leaves_the_array_idle():
    dense, depthwise = (nn.Conv2d(64, 64, 3, groups=groups) for groups in (1, 64))
    assert estimate_us(depthwise, 1, 64, 32, 32) == estimate_us(dense, 1, 64, 32, 32)


def test_a_boundary_charges_for_quantizing_and_for_layout():
    costs = CostModel(load_target("aries-rb"), "single")
    moved, quantized, reordered = (
        costs.transfer_ns(Value(TensorType.parse(text)), 8)
        for text in ("i8[3,224,224]", "f32[3,224,224]", "f32[1,3,224,224]")
    )
    assert moved < quantized < reordered
    assert reordered - moved == pytest.approx(90_000, rel=0.01)  # as traced on ResNet-50


@pytest.mark.parametrize("name", ["ResNet-50", "VGG-16", "ConvNeXt-T"])
def test_the_target_file_still_matches_published_latencies(name):
    build, published_ms, quant = PUBLISHED[name]
    with torch.device("meta"):
        model, inputs = build()
    report = npucc.compile(model.eval(), kwargs=inputs, quant=quant, dry_run=True).report
    assert report.summary.estimated_us / 1e3 == pytest.approx(published_ms["single"], rel=0.25)
