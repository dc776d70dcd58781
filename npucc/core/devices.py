"""The devices that a node can be placed on, by number and by name."""

from __future__ import annotations

HOST = 0
NPU = 1  # the first chip; chip n is device NPU + n
HOST_NAME = "host"


def device_name(device: int) -> str:
    return HOST_NAME if device == HOST else f"npu:{device - NPU}"
