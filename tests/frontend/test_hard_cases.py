"""Code that goes round PyTorch's Python interface is captured, or refused with the cause."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

from support import check, compile_exact, failure_of, stateless

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def in_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result()


def catching_a_refusal(x):
    with contextlib.suppress(Exception):
        return x.clone().apply_(abs)
    return x


def catching_a_bad_index(x):
    with contextlib.suppress(IndexError):
        return x * x[(x[:1] * 0 + 9).long()].item()
    return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (in_a_thread, "another thread"),
        (catching_a_refusal, "apply_ exposes"),
        (catching_a_bad_index, "catches IndexError"),
        (lambda x: x * (ctypes.c_float * 2)()[x.data_ptr()], "data_ptr exposes"),
    ],
)
def test_what_capture_cannot_follow_is_refused(function, cause):
    assert cause in str(failure_of("E102", compile_exact, stateless(function), randn(2)))


def test_an_error_of_shapes_may_be_caught():
    def forward(x):
        with contextlib.suppress(RuntimeError):
            return x @ x
        return x @ x.T

    assert check(forward, randn(2, 3))["matmul"] == 1


def test_addresses_tell_views_from_copies():
    def forward(x):
        return [x * (x.data_ptr() == y.data_ptr()) for y in (x[:1], x[1:], x.clone())]

    assert check(forward, randn(2)) == {"mul": 1}


def test_a_lazy_module_must_have_run():
    assert "lazy" in str(failure_of("E102", compile_exact, nn.LazyLinear(2).eval(), randn(2)))


def test_a_script_module_is_captured_and_keeps_its_weights():
    model = nn.Sequential(torch.jit.script(nn.Linear(3, 3)), nn.ReLU()).eval()
    weight = model[0].weight
    assert check(model, randn(2, 3)) == {"linear": 1, "relu": 1}
    assert model[0].weight is weight


def test_a_program_decomposed_to_core_aten_is_native():
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(3), nn.LayerNorm(3)).eval()
    program = torch.export.export(model, (randn(1, 3, 8, 8),)).run_decompositions()
    kinds = check(program.module(), randn(1, 3, 8, 8), tolerance=1e-4)
    assert set(kinds) == {"conv", "max_pool", "group_norm", "adaptive_avg_pool", "layer_norm"}


def test_a_pool_whose_indices_are_used_stays_whole():
    pool = nn.MaxPool2d(2, return_indices=True).eval()
    assert check(pool, randn(1, 1, 4, 4)) == {"aten::max_pool2d_with_indices": 1}
