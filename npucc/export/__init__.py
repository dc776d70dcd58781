"""Writes the NPU segments of an artifact as ONNX models. Needs the extra `onnx`."""
