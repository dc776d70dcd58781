import random
from itertools import combinations

import pytest
import torch
from torch import nn

import npucc
from npucc.color import packing
from npucc.color.packing import Buffer, extent, pack, peak_live_bytes
from support import Net, assert_matches, compile_exact, compile_quantized, on_host, relative_error


def random_buffers(seed):
    draw = random.Random(seed)
    starts = [draw.randrange(60) for _ in range(80)]
    return [Buffer(n, n + draw.choice([0, 1, 2, 30]), draw.randrange(100)) for n in starts]


@pytest.mark.parametrize("bands", [256, 0], ids=["first fit", "as they come"])
def test_buffers_alive_together_never_overlap(monkeypatch, bands):
    monkeypatch.setattr(packing, "_BANDS_A_BUFFER", bands)
    for buffers in map(random_buffers, range(50)):
        offsets = pack(buffers)
        for (a, at), (b, bt) in combinations(zip(buffers, offsets, strict=True), 2):
            if a.first <= b.last and b.first <= a.last:
                assert min(at + a.nbytes, bt + b.nbytes) <= max(at, bt)
        assert 1 <= extent(buffers, offsets) / peak_live_bytes(buffers) < 1.6


def residual_network():
    def forward(net, x):
        for layer in net.layers:
            early = layer(x)
            x = x + on_host(early.T.relu()).T + early
        return x, x.flatten()[::2]

    return Net(forward, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(6)))


@pytest.mark.parametrize("quant", ["none", "w8a16"])
def test_slots_are_reused_and_results_outlive_the_next_call(quant):
    model, x = residual_network(), torch.randn(16, 32)
    artifact = compile_exact(model, x, quant=quant)
    (memory,) = artifact.report.memory
    assert memory.activation_bytes == memory.peak_live_bytes <= 4 * 16 * 32 * 2
    with torch.inference_mode():
        first = artifact(x)
    artifact(x / 2)
    assert max(map(relative_error, first, model(x))) < (1e-6 if quant == "none" else 0.02)


@pytest.mark.parametrize("quant", ["none", "w8a16"])
def test_a_wrong_memory_plan_gives_a_wrong_answer(quant):
    model, x = Net(lambda net, x: net.fc(x).relu() + x, fc=nn.Linear(32, 32)), torch.randn(16, 32)
    artifact = compile_exact(model, x, quant=quant)
    slots = artifact._file.manifest.arenas["npu:0"].slots
    slots.update({name: (0, nbytes) for name, (_, nbytes) in slots.items()})
    assert relative_error(artifact(x), model(x)) > 0.3


def test_state_counts_towards_a_chips_memory():
    def forward(net, x):
        net.total.add_(x)
        return net.total * 2

    model, x = Net(forward, total=torch.zeros(64, 64)), torch.randn(64, 64)
    artifact = compile_exact(model, x)
    assert artifact.report.memory[0].state_bytes == 64 * 64 * 2
    for _ in range(3):
        assert_matches(artifact, model, x)


@pytest.mark.parametrize(("quant", "bits"), [("w8a8", 8), ("w4a16", 4)])
def test_a_shared_weight_is_held_once(quant, bits):
    model = Net(lambda net, x: net.fc(net.fc(x).relu()), fc=nn.Linear(64, 64, bias=False))
    report = npucc.compile(
        model, (torch.randn(2, 64),), quant=quant, allocator="greedy", dry_run=True
    ).report
    scales, groups = 64 * 4, 64 * 2 * 12 // 8 * (bits == 4)  # a step and a zero to 32 weights
    assert report.memory[0].weight_bytes == 64 * 64 * bits // 8 + scales + groups


def test_a_move_has_its_operands_bits_so_its_slot_needs_no_more():
    def forward(net, x):
        return net.second(net.first(x).relu().t()[:4].reshape(8, 4))

    model = Net(forward, first=torch.nn.Linear(8, 8), second=torch.nn.Linear(4, 4))
    file = compile_quantized(model, torch.randn(8, 8), override="slice=a16")._file
    moves, encodings = [n for n in file.graph.nodes if n.keeps_encoding], file.encodings()
    assert len(moves) == 3
    assert all(encodings[n.result] == encodings[n.operands[0]] for n in moves)
