"""Turns a prompt and pictures into a model's inputs, with its own tokenizer and processor."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from npucc.hf.loading import (
    keep_pictures_whole,
    load_image_processor,
    load_processor,
    load_tokenizer,
    quiet,
)
from npucc_ir.diagnostics import Code, error

_FILES = (
    "tokenizer*",
    "*.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "*processor_config.json",
)


def files_of(source: str) -> dict[str, bytes]:
    """The files that `Chat` reads, other than the config, once they have been downloaded."""
    try:
        folder = Path(transformers.utils.cached_file(source, "config.json")).parent
    except (OSError, TypeError, ValueError):
        return {}
    found = (
        f
        for f in sorted(folder.iterdir())
        if f.is_file() and f.suffix != ".py" and any(fnmatch(f.name, p) for p in _FILES)
    )
    return {file.name: file.read_bytes() for file in found}


class Chat:
    def __init__(self, source: str, config: Any, has_images: bool) -> None:
        self.tokenizer: Any = load_tokenizer(source) if source else None
        self._config = config
        self._processor = (
            load_processor(source) if source and has_images and self.tokenizer else None
        )
        self.image_processor: Any = getattr(self._processor, "image_processor", None)
        if source and has_images and self.image_processor is None:
            self.image_processor = load_image_processor(source)
        keep_pictures_whole(self.image_processor)

    @staticmethod
    def from_files(files: Mapping[str, bytes], config: str, has_images: bool) -> Chat:
        with tempfile.TemporaryDirectory() as folder:
            for name, contents in {**files, "config.json": config.encode()}.items():
                (Path(folder) / Path(name).name).write_bytes(contents)
            with quiet():
                return Chat(
                    folder,
                    transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False),
                    has_images,
                )

    def inputs(
        self,
        prompt: str,
        images: Sequence[Image],
        count_features: Callable[[dict[str, Tensor]], int],
        raw: bool = False,
        answer: str = "",
    ) -> dict[str, Tensor]:
        """Encode a prompt, in the chat template unless `raw`. An `answer` follows the prompt."""
        if self.tokenizer is None or (images and self.image_processor is None):
            lacking = "tokenizer" if self.tokenizer is None else "image processor"
            raise error(
                Code.BAD_INPUT,
                f"the model came without a {lacking}",
                help="give generate its inputs as tensors, in Python",
            )
        text, is_templated = self._text(prompt, len(images), raw)
        options = {"add_special_tokens": not is_templated, "return_tensors": "pt"}
        if images and self._processor is not None:
            return dict(self._processor(text=[text + answer], images=[list(images)], **options))
        tokens = self.tokenizer([text + answer], **options)
        if not images:
            return {"input_ids": tokens["input_ids"]}
        # Without the model's processor, each mark is repeated for each of its image's features.
        mark, by_image = self._config.image_token_id, (self._pixels([image]) for image in images)
        repeats = (
            [mark] * count_features(next(by_image)) if t == mark else [t]
            for t in tokens["input_ids"][0].tolist()
        )
        ids = torch.tensor([list(itertools.chain(*repeats))])
        return {"input_ids": ids, "mm_token_type_ids": (ids == mark).int(), **self._pixels(images)}

    def _pixels(self, images: Sequence[Image]) -> dict[str, Tensor]:
        encoded = self.image_processor(images=list(images), return_tensors="pt")
        return {name: each for name, each in encoded.items() if isinstance(each, Tensor)}

    def _text(self, prompt: str, images: int, raw: bool) -> tuple[str, bool]:
        speaker = next(
            (
                each
                for each in (self._processor, self.tokenizer)
                if getattr(each, "chat_template", None)
            ),
            None,
        )
        mark = self.tokenizer.convert_ids_to_tokens(self._config.image_token_id) if images else ""
        if mark and mark in prompt:
            message = (
                f"the prompt holds {mark}, which marks an image; the images are put before the"
                " prompt"
            )
            raise error(Code.BAD_INPUT, message)
        if raw or speaker is None:
            return mark * images + prompt, False
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": prompt}]
        message_parts = parts if images or speaker is self._processor else prompt
        text = speaker.apply_chat_template(
            [{"role": "user", "content": message_parts}], add_generation_prompt=True, tokenize=False
        )
        return text, True
