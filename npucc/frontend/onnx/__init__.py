"""ONNX models, run as torch calls. Needs the extra `onnx`."""
