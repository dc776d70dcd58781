"""Times an image classifier's artifact beside float eager PyTorch and ONNX Runtime's int8.

pip install onnx onnxruntime
python tools/simulator_speed.py microsoft/resnet-50 resnet.nxq
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnxruntime
import torch
from onnxruntime import quantization

import npucc
from npucc.frontend.sources.resolve import resolve
from npucc.interp.int_gemm import safe_digit_bits

_ROUNDS = 15


def onnx_runtime_int8(model: torch.nn.Module, pixels: torch.Tensor) -> Callable[[], Any]:
    feed = {"pixel_values": pixels.numpy()}
    batches = iter([feed])
    with tempfile.TemporaryDirectory() as folder:
        floats, integers = (str(Path(folder, name)) for name in ("float.onnx", "int8.onnx"))
        torch.onnx.export(model, (pixels,), floats, input_names=list(feed), dynamo=False)
        reader = SimpleNamespace(get_next=lambda: next(batches, None))
        quantization.quantize_static(
            floats,
            integers,
            reader,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(integers, options)
    return lambda: session.run(None, feed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("artifact", type=Path)
    arguments = parser.parse_args()

    source, artifact = resolve(arguments.model), npucc.load(arguments.artifact)
    pixels = source.kwargs["pixel_values"]
    runners: dict[str, Callable[[], Any]] = {
        "float eager": lambda: source.model(pixels),
        f"simulator, {artifact.report.quant}": lambda: artifact(pixels),
        "ONNX Runtime, int8": onnx_runtime_int8(source.model, pixels),
    }
    best = dict.fromkeys(runners, float("inf"))
    with torch.no_grad():
        for _ in range(_ROUNDS):
            for name, run in runners.items():
                start = time.perf_counter()
                run()
                best[name] = min(best[name], time.perf_counter() - start)
    print(f"{torch.get_num_threads()} threads; exact int8 digits have {safe_digit_bits()} bits")
    for name, seconds in best.items():
        print(
            f"{name}: {seconds * 1e3:.0f} ms, {best['float eager'] / seconds:.2f} times as fast as"
            " eager"
        )


if __name__ == "__main__":
    main()
