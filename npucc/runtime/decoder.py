"""Drives the decoder's entry points over one key-value cache."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npucc.artifact.generation import DECODE, PREFILL, WINDOW, Generation
from npucc.hf.decoder_inputs import Row, completed, token_axis
from npucc.interp.torch_types import TORCH_DTYPES
from npucc.runtime.entry_points import EntryPoints
from npucc_ir.diagnostics import Code, error


def tokens_of(row: Row, places: slice | Tensor) -> Row:
    return {
        name: each[..., places] if token_axis(name) == -1 else each[:, places]
        for name, each in row.items()
    }


def joined(rows: Sequence[Row]) -> Row:
    return {name: torch.cat([row[name] for row in rows], token_axis(name)) for name in rows[0]}


class Decoder:
    """Scores tokens after a prompt. An artifact has one cache, so it follows one text at a time."""

    def __init__(self, entries: EntryPoints, generation: Generation) -> None:
        self._entries = entries
        self._limits = generation
        inputs = (
            value for value in entries.file.entry(DECODE).graph.inputs if value.name != "offset"
        )
        self._like = {v.name: torch.zeros(v.shape, dtype=TORCH_DTYPES[v.dtype]) for v in inputs}
        self._fed: list[Row] = []  # what the cache holds, in the pieces that it came in
        self._reusable = 0  # how much of that is as a prompt would have left it
        self._length = 0

    def extend(self, tokens: Sequence[int] | Tensor) -> Tensor:
        """Append one token, or a whole decode window. Returns the logits after each."""
        ids, window = torch.as_tensor(tokens, dtype=torch.int64).reshape(1, -1), self._limits.window
        count = ids.shape[1]
        if count != 1 and (count != window or not window):
            message = (
                f"the artifact decodes {f'1 or {window} tokens' if window else 'one token'} at a"
                f" time, not {count}"
            )
            raise error(
                Code.BAD_INPUT, message, help=f"compile it with --decode-window {max(count, 2)}"
            )
        last = (
            self._fed[-1]["position_ids"][..., -1:] if self._fed else self._like["position_ids"] - 1
        )
        row = completed(
            {"input_ids": ids, "position_ids": last + torch.arange(1, count + 1)}, self._like
        )
        return self._score(DECODE if count == 1 else WINDOW, row)

    def roll_back(self, count: int) -> None:
        """Forget the last `count` tokens."""
        if not 0 <= count <= self._length:
            raise error(
                Code.BAD_INPUT, f"can't roll back {count} tokens: the cache holds {self._length}"
            )
        self._length -= count
        self._reusable = min(self._reusable, self._length)
        while count > 0:
            count -= (last := self._fed.pop())["input_ids"].shape[1]
            self._fed += [tokens_of(last, slice(-count))] if count < 0 else []

    def read(self, row: Row) -> Tensor:
        """Fill the cache with a prompt, keeping any shared start. Returns the next logits."""
        row, chunk = completed(row, self._like), self._limits.chunk
        last = row["input_ids"].shape[1] - 1
        self.require_room(last + 1, "the prompt has")
        self.roll_back(self._length - min(self._shared_start(row), last))
        while self._length < last:
            # A short chunk is filled up with its last token, which later ones overwrite.
            places = torch.arange(self._length, self._length + chunk).clamp(max=last - 1)
            self._run(PREFILL, tokens_of(row, places), min(chunk, last - self._length))
        return self._score(DECODE, tokens_of(row, slice(last, None)))[0]

    def _shared_start(self, row: Row) -> int:
        most = min(self._reusable, row["input_ids"].shape[1])
        if not most:
            return 0
        ours, theirs = (tokens_of(each, slice(most)) for each in (joined(self._fed), row))
        differs = sum(
            (ours[n] != theirs[n]).movedim(token_axis(n), 0).flatten(1).any(1) for n in ours
        )
        return int((torch.as_tensor(differs).cumsum(0) == 0).sum())

    def _score(self, entry: str, row: Row) -> Tensor:
        count = row["input_ids"].shape[1]
        self.require_room(self._length + count, "the text would have")
        return self._run(entry, row, count)[0].float()

    def _run(self, entry: str, row: Row, count: int) -> Tensor:
        offset = torch.tensor(self._length, dtype=torch.int32)
        result: Tensor = self._entries((), {**row, "offset": offset}, entry)
        self._fed.append(tokens_of(row, slice(count)))
        self._reusable += count * (self._reusable == self._length and entry != WINDOW)
        self._length += count
        return result

    def require_room(self, tokens: int, subject: str) -> None:
        if tokens > self._limits.max_context:
            message = (
                f"{subject} {tokens} tokens, and the artifact's context holds"
                f" {self._limits.max_context}"
            )
            raise error(
                Code.BAD_INPUT, message, help=f"compile it with --max-context {tokens} or more"
            )
