"""What an artifact keeps of how raw data becomes its inputs, and of what its outputs mean."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel


class Preprocessing(BaseModel):
    recipe: str = ""  # as `--preprocess` takes it
    config: dict[str, Any] = {}  # the model's, as Transformers writes it
    files: list[str] = []  # of its tokenizer, image processor or feature extractor
    task: str = ""  # the name of its metric
