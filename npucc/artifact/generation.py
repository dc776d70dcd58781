"""What an artifact that generates holds beside its entry points."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, PositiveInt

PREFILL, DECODE, WINDOW = "prefill", "decode", "decode-window"


class TowerVariant(BaseModel):
    """An entry point that encodes these images in one call."""

    entry: str
    layouts: list[str]
    sizes: list[tuple[int, int]]  # width and height


class Generation(BaseModel):
    max_context: PositiveInt
    chunk: PositiveInt
    window: int  # 0 if there is no such entry point
    model_class: str
    config: str  # as Transformers writes it
    defaults: dict[str, Any]  # its generation config, with the end-of-sequence ids
    towers: list[TowerVariant]
    files: list[str]  # of the tokenizer, the processor and the chat template
