"""What comes with a Transformers model to prepare its inputs and to read its outputs."""

from __future__ import annotations

import json
import tempfile
import weakref
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from npucc.hf.loading import load_feature_extractor, load_image_processor, load_tokenizer, quiet
from npucc_ir.diagnostics import Code, error

_PATH = "_name_or_path"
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
    """The files of a model's tokenizer and processors, once they have been downloaded."""
    try:
        is_folder = Path(source).is_dir()
        folder = Path(source) if is_folder else _cached_folder(source)
    except (OSError, TypeError, ValueError):
        return {}
    found = (
        f
        for f in sorted(folder.iterdir())
        if f.is_file() and f.suffix != ".py" and any(fnmatch(f.name, p) for p in _FILES)
    )
    return {file.name: file.read_bytes() for file in found}


def _cached_folder(source: str) -> Path:
    return Path(transformers.utils.cached_file(source, "config.json")).parent


def config_fields(config: Any, *omitted: str) -> dict[str, Any]:
    """A config as plain data, without the path that it was loaded from."""
    everything = json.loads(config.to_json_string(use_diff=False))
    fields: dict[str, Any] = _without(everything, (_PATH, *omitted))
    return fields


def _without(fields: Any, names: Collection[str]) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {name: _without(each, names) for name, each in fields.items() if name not in names}


def unpacked(files: Mapping[str, bytes], config: str) -> tempfile.TemporaryDirectory[str]:
    """Write an artifact's files into a folder, from which Transformers can load them."""
    folder = tempfile.TemporaryDirectory(prefix="npucc-")
    for name, contents in {**files, "config.json": config.encode()}.items():
        (Path(folder.name) / Path(name).name).write_bytes(contents)
    return folder


class Processors:
    """A model's tokenizer, image processor and feature extractor. Each is None if it has none."""

    def __init__(self, source: str, config: Mapping[str, Any]) -> None:
        self._source, self.config = source, config

    @staticmethod
    def named(source: str) -> Processors:
        """Those of a Hugging Face id or folder, which need not hold a model."""
        try:
            with quiet():
                config = transformers.PretrainedConfig.get_config_dict(source)[0]
        except (OSError, ValueError):
            config = {}
        found = Processors(source, _without(config, [_PATH]))
        if not (found.for_pictures or found.for_sound or found.tokenizer):
            message = f"--preprocess {source} is no preset, and no model with a processor"
            help = "give imagenet, yolo, a recipe such as resize=crop,mean=0.5, or a model's folder"
            raise error(Code.BAD_OPTION, message, help=help)
        return found

    @staticmethod
    def from_files(files: Mapping[str, bytes], config: Mapping[str, Any]) -> Processors:
        folder = unpacked(files, json.dumps(config))
        found = Processors(folder.name, config)
        weakref.finalize(found, folder.cleanup)
        return found

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._source) if self._source else None

    @cached_property
    def for_pictures(self) -> Any:
        return load_image_processor(self._source) if self._source else None

    @cached_property
    def for_sound(self) -> Any:
        return load_feature_extractor(self._source) if self._source else None

    def files(self) -> dict[str, bytes]:
        """Their files. Only those that have been loaded are sure to have been downloaded."""
        return files_of(self._source) if self._source else {}
