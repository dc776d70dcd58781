"""Turns pictures and text into a Transformers model's inputs, in the shapes of its example."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from npucc.hf.errors import unprepared
from npucc.hf.loading import dummy_inputs_for, load_tokenizer
from npucc_ir.diagnostics import Code, error

# Running text is read only as far as this many tokens, or this many windows if that is further.
_TOKENS = 8192
_WINDOWS = 8


class Preprocessor:
    """Prepares pictures and text with the model's own processor and tokenizer."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._source: str = self._model.name_or_path

    @cached_property
    def _image_maker(self) -> Any:
        maker = dummy_inputs_for(self._model, self._source)
        return maker if maker.processor else None

    @cached_property
    def _optional_tokenizer(self) -> Any:
        return load_tokenizer(self._source) if self._source else None

    def image(self, image: Image, where: str) -> Mapping[str, Tensor]:
        if not self._source or self._image_maker is None:
            raise unprepared(where, "a picture", "image processor")
        encoded: Mapping[str, Tensor] = self._image_maker.encode_image(image)
        return encoded

    def tokenizer(self, example: Mapping[str, Any], where: str) -> Any:
        if not isinstance(example.get("input_ids"), Tensor) or self._optional_tokenizer is None:
            raise unprepared(where, "text", "tokenizer")
        return self._optional_tokenizer

    def prompt(self, text: str, example: Mapping[str, Any], where: str) -> Mapping[str, Tensor]:
        """Encode a text: padded if the model takes a mask and no picture, and else repeated."""
        tokenizer = self.tokenizer(example, where)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if not tokens:
            raise error(Code.BAD_CALIBRATION, f"{where} holds no text")
        layout, free = self._layout(example, tokenizer)
        is_padded = "attention_mask" in example and "pixel_values" not in example
        if not is_padded or len(tokens) * len(layout) >= int(free.sum()):
            return self._filled(example, layout, free, itertools.cycle(tokens))
        own = torch.tensor(tokenizer(text)["input_ids"])
        ids, mask = (
            torch.full_like(layout, tokenizer.pad_token_id or 0),
            torch.zeros_like(example["attention_mask"]),
        )
        ids[:, : len(own)], mask[:, : len(own)] = own, 1
        return {"input_ids": ids, "attention_mask": mask}

    def windows(
        self, text: str, example: Mapping[str, Any], where: str
    ) -> Iterator[Mapping[str, Tensor]]:
        tokenizer = self.tokenizer(example, where)
        layout, free = self._layout(example, tokenizer)
        size = max(int(free.sum()), 1)
        most = max(_WINDOWS, -(-_TOKENS // size)) * size
        start = text[: 32 * most]  # no token stands for so many characters on average
        tokens = tokenizer(start, add_special_tokens=False, verbose=False)["input_ids"][:most]
        for first in range(0, max(len(tokens) - size + 1, min(len(tokens), 1)), size):
            yield self._filled(example, layout, free, itertools.cycle(tokens[first : first + size]))

    def _layout(self, example: Mapping[str, Any], tokenizer: Any) -> tuple[Tensor, Tensor]:
        """Token ids with the marks that every sample has, and the places that are left for text."""
        layout = example["input_ids"].clone().reshape(-1, example["input_ids"].shape[-1])
        if "pixel_values" in example:
            fields = self._model.config.to_dict()
            marks = [t for name, t in fields.items() if "token_i" in name and isinstance(t, int)]
            return layout, ~torch.isin(layout, torch.tensor(marks, dtype=layout.dtype))
        marked = tokenizer("a", return_special_tokens_mask=True)
        is_mark, free = marked["special_tokens_mask"], torch.ones_like(layout, dtype=torch.bool)
        before, after = is_mark.index(0), is_mark[::-1].index(0)
        for place in (
            (*range(before), *range(-after, 0)) if before + after < layout.shape[1] else ()
        ):
            layout[:, place], free[:, place] = marked["input_ids"][place], False
        return layout, free

    @staticmethod
    def _filled(
        example: Mapping[str, Any], layout: Tensor, free: Tensor, tokens: Iterator[int]
    ) -> Mapping[str, Tensor]:
        text = torch.tensor(list(itertools.islice(tokens, int(free.sum()))), dtype=layout.dtype)
        filled = {
            "input_ids": layout.masked_scatter(free, text).reshape(example["input_ids"].shape)
        }
        if isinstance(mask := example.get("attention_mask"), Tensor) and mask.shape == layout.shape:
            filled["attention_mask"] = torch.ones_like(mask)
        return filled
