"""The settings of `generate`, and the choice of each next token."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import torch
import transformers
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError
from torch import Tensor

from npucc_ir.diagnostics import Code, error

_DEFAULT_NEW_TOKENS = 20  # as in Transformers


def _listed(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple) else [value]


class Sampling(BaseModel):
    """The settings of `generate`, named as in Transformers. Temperature and seed may be lists."""

    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt | None = None
    min_new_tokens: NonNegativeInt = 0
    do_sample: bool = False
    temperature: Annotated[
        list[Annotated[float, Field(ge=0, allow_inf_nan=False)]], BeforeValidator(_listed)
    ] = [1.0]
    seed: Annotated[list[int] | None, BeforeValidator(_listed)] = None
    top_k: NonNegativeInt = 50
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    no_repeat_ngram_size: NonNegativeInt = 0
    suppress_tokens: list[int] = []
    eos_token_id: Annotated[list[int], BeforeValidator(_listed)] = []
    pad_token_id: int | None = None
    num_beams: Annotated[int, Field(ge=1, le=1)] = 1
    use_cache: bool = True
    return_dict_in_generate: bool = False
    output_logits: bool = False
    output_scores: bool = False

    @staticmethod
    def of(defaults: Mapping[str, Any], given: Mapping[str, Any], rows: int) -> Sampling:
        """Merge the defaults with what was given. As in Transformers, None turns one off."""
        own = {
            name: each
            for name, each in defaults.items()
            if name in Sampling.model_fields and name != "num_beams"
        }
        merged: dict[str, Any] = (
            own | dict(given) | ({"top_k": 0} if given.get("top_k", 0) is None else {})
        )
        try:
            settings = Sampling(**{name: each for name, each in merged.items() if each is not None})
        except ValidationError as failure:
            fault = failure.errors()[0]
            raise error(
                Code.BAD_OPTION, f"bad {fault['loc'][0]} {fault['input']!r}: {fault['msg']}"
            ) from None
        for name, values in (("temperature", settings.temperature), ("seed", settings.seed or [0])):
            if len(values) not in (1, rows):
                raise error(Code.BAD_OPTION, f"{name} has {len(values)} values, for {rows} prompts")
        return settings

    def most_new_tokens(self, prompt_length: int) -> int:
        if self.max_new_tokens is None and self.max_length is not None:
            return max(self.max_length - prompt_length, 1)
        return self.max_new_tokens or _DEFAULT_NEW_TOKENS


class TokenSampler:
    """Picks one row's tokens, with a generator of its own that other rows can't disturb."""

    def __init__(self, settings: Sampling, row: int, prompt_length: int) -> None:
        def own(values: Sequence[Any]) -> Any:
            return values[row % len(values)]

        temperature, ends = own(settings.temperature), settings.eos_token_id
        self._draws = settings.do_sample and temperature > 0
        self._generator = (
            torch.Generator().manual_seed(own(settings.seed)) if settings.seed else None
        )
        hf, s = transformers, settings
        wanted: list[tuple[Any, Callable[[], Any]]] = [
            (
                s.repetition_penalty != 1,
                lambda: hf.RepetitionPenaltyLogitsProcessor(s.repetition_penalty),
            ),
            (
                s.no_repeat_ngram_size,
                lambda: hf.NoRepeatNGramLogitsProcessor(s.no_repeat_ngram_size),
            ),
            (
                s.min_new_tokens and ends,
                lambda: hf.MinNewTokensLengthLogitsProcessor(prompt_length, s.min_new_tokens, ends),
            ),
            (s.suppress_tokens, lambda: hf.SuppressTokensLogitsProcessor(s.suppress_tokens)),
            (self._draws and temperature != 1, lambda: hf.TemperatureLogitsWarper(temperature)),
            (self._draws and s.top_k, lambda: hf.TopKLogitsWarper(s.top_k)),
            (self._draws and s.top_p < 1, lambda: hf.TopPLogitsWarper(s.top_p)),
            (self._draws and s.min_p, lambda: hf.MinPLogitsWarper(s.min_p)),
        ]
        self._processors = [make() for is_wanted, make in wanted if is_wanted]

    def __call__(self, so_far: Sequence[int], logits: Tensor) -> tuple[int, Tensor]:
        """The next token, and the scores that it was chosen by."""
        scores = logits[None]
        for process in self._processors:
            scores = process(torch.tensor([so_far]), scores)
        if self._draws:
            return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator)), scores[
                0
            ]
        return int(scores.argmax()), scores[0]
