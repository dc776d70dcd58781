"""The simulator: runs an artifact's NPU segments in integers and its host segments in torch."""
