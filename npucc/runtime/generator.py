"""`generate` for an artifact: images through the tower, prompts through the decoder."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npucc.artifact.generation import DECODE, Generation
from npucc.hf.decoder_inputs import DecoderInputs, Row, checked_inputs, text_rows
from npucc.hf.image_batching import ImageInputs, digest_of, joined_features, packed, split_images
from npucc.hf.sampling import Sampling, TokenSampler
from npucc.interp.pytree import Record
from npucc.interp.torch_types import TORCH_DTYPES
from npucc.runtime.decoder import Decoder
from npucc.runtime.entry_points import EntryPoints
from npucc_ir.diagnostics import Code, did_you_mean, error

_REMEMBERED_CALLS = 16  # of the tower


class _Continuation(NamedTuple):
    tokens: list[int]
    logits: list[Tensor]
    scores: list[Tensor]


class Generator:
    def __init__(self, entries: EntryPoints, generation: Generation) -> None:
        self.decoder = Decoder(entries, generation)
        self._entries = entries
        self.generation = generation
        self._encoded: dict[bytes, Any] = {}
        self._lock = threading.Lock()

    def start(self, inputs: Mapping[str, Any]) -> Tensor:
        rows = self._rows(checked_inputs(inputs))
        if len(rows) != 1:
            raise error(
                Code.BAD_INPUT,
                f"the decoder follows one prompt at a time, and {len(rows)} were given",
            )
        return self.decoder.read(rows[0])

    def generate(self, given: Mapping[str, Any], streamer: Any) -> Any:
        named = {name: each for name, each in given.items() if name not in Sampling.model_fields}
        for name, each in named.items():
            if (
                each is not None
                and not isinstance(each, Tensor)
                and name not in ("input_ids", "attention_mask")
            ):
                help = did_you_mean(name, Sampling.model_fields, "its settings")
                raise error(Code.BAD_OPTION, f"generate has no setting {name}", help=help)
        inputs = checked_inputs(named)
        prompts, mask = inputs["input_ids"], inputs["attention_mask"].bool()
        settings = Sampling.of(
            self.generation.defaults,
            {k: v for k, v in given.items() if k not in named},
            len(prompts),
        )
        if streamer is not None and len(prompts) > 1:
            raise error(Code.BAD_OPTION, "a streamer takes one prompt at a time")
        self.decoder.require_room(int(mask.sum(1).max()), "the prompt has")
        with self._lock:
            rows = self._rows(inputs)
            found = [
                self._continue(
                    row,
                    prompts[n, mask[n]].tolist(),
                    n,
                    settings,
                    settings.most_new_tokens(prompts.shape[1]),
                    streamer,
                )
                for n, row in enumerate(rows)
            ]
        return _as_transformers_would(prompts, found, settings)

    def _continue(
        self, row: Row, prompt: list[int], number: int, settings: Sampling, most: int, streamer: Any
    ) -> _Continuation:
        choose, found = TokenSampler(settings, number, len(prompt)), _Continuation([], [], [])
        if streamer is not None:
            streamer.put(torch.tensor([prompt]))
        logits = self.decoder.read(row)
        while True:
            token, scores = choose(prompt + found.tokens, logits)
            found.tokens.append(token)
            found.logits.extend([logits] * settings.output_logits)
            found.scores.extend([scores] * settings.output_scores)
            if streamer is not None:
                streamer.put(torch.tensor([token]))
            if token in settings.eos_token_id or len(found.tokens) >= most:
                break
            logits = self.decoder.extend([token])[0]
        if streamer is not None:
            streamer.end()
        return found

    def _rows(self, inputs: dict[str, Tensor]) -> list[Row]:
        if any(name.endswith("_videos") for name in inputs):
            raise error(Code.BAD_INPUT, "the artifact takes no video")
        if "pixel_values" in inputs and self.generation.towers:
            return self._decoder_inputs(inputs, lambda call, _: self.encode(call))
        for name, each in inputs.items():
            if name not in ("input_ids", "attention_mask") and not (
                name.endswith("token_type_ids") and not each.any()
            ):
                raise error(
                    Code.BAD_INPUT,
                    f"the artifact has no input {name}"
                    + " without pixel_values" * bool(self.generation.towers),
                )
        return text_rows(inputs["input_ids"], inputs["attention_mask"])

    @cached_property
    def _decoder_inputs(self) -> DecoderInputs:
        embeds = next(
            v for v in self._entries.file.entry(DECODE).graph.inputs if v.name == "image_embeds"
        )
        return DecoderInputs(
            self.generation.model_class,
            self.generation.config,
            (embeds.shape[-1], TORCH_DTYPES[embeds.dtype]),
        )

    def encode(self, call: dict[str, Tensor]) -> Any:
        calls = list(packed(split_images(call), self.generation.towers))
        return joined_features(
            [self._encode_once(variant.entry, piece) for variant, piece in calls]
        )

    def _encode_once(self, entry: str, piece: ImageInputs) -> Any:
        # Processors give float32 pixels whatever the model's type, and the model converts them.
        types = {
            v.name: TORCH_DTYPES[v.dtype] for v in self._entries.file.entry(entry).graph.inputs
        }
        piece = {name: each.to(types.get(name, each.dtype)) for name, each in sorted(piece.items())}
        features = self._encoded.pop(digest := digest_of(entry, piece.values()), None)
        if features is None:
            features = self._entries((), {n: each.contiguous() for n, each in piece.items()}, entry)
        self._encoded[digest] = features
        if len(self._encoded) > _REMEMBERED_CALLS:
            del self._encoded[next(iter(self._encoded))]
        return features


def _as_transformers_would(prompts: Tensor, found: list[_Continuation], settings: Sampling) -> Any:
    """Assemble `generate`'s result. A row that ends early is padded, with zeros for its logits."""
    steps = max(len(each.tokens) for each in found)
    pad = (
        next(iter(settings.eos_token_id), 0)
        if settings.pad_token_id is None
        else settings.pad_token_id
    )
    tokens = torch.tensor([each.tokens + [pad] * (steps - len(each.tokens)) for each in found])
    sequences = torch.cat([prompts, tokens], 1)
    if not settings.return_dict_in_generate:
        return sequences
    result = Record(sequences=sequences)
    for name in ("scores", "logits"):
        if getattr(found[0], name):
            by_row = [torch.stack(getattr(each, name)) for each in found]
            result[name] = torch.nn.utils.rnn.pad_sequence(by_row).unbind()
    return result
