"""Builds small ONNX models, and runs them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import torch

import npucc


def parsed(text, opset=20, **initializers):
    """From ONNX's text syntax, with arrays as initializers."""
    imports = f'"" : {opset}, "acme" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def saved(folder, model, **options):
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def randn(*shape):
    return torch.randn(shape).numpy()


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def compile_file(path, **options):
    return npucc.compile(path, **{"quant": "none", "allocator": "greedy", **options})


def assert_as_in_runtime(artifact, path, tolerance=1e-5, **inputs):
    expected = session(path).run(None, inputs)
    actual = artifact(**{name: torch.as_tensor(each) for name, each in inputs.items()})
    for ours, theirs in zip(actual.values(), expected, strict=True):
        torch.testing.assert_close(ours, torch.as_tensor(theirs), rtol=tolerance, atol=tolerance)
