"""The entry points of an artifact, which share one copy of its weights and its cache."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from npucc.artifact.container import ArtifactFile
from npucc.runtime.simulator import Simulator, StoredTensors
from npucc_ir.diagnostics import Code, NpuccError, error


class EntryPoints:
    def __init__(self, file: ArtifactFile) -> None:
        self.file = file
        self._shared = StoredTensors(file)
        self._simulators: dict[str, Simulator] = {}

    def __getitem__(self, name: str) -> Simulator:
        if name not in self._simulators:
            with self._short_of_memory():
                self._simulators[name] = Simulator(self.file.entry(name), self._shared)
        return self._simulators[name]

    @contextmanager
    def _short_of_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as failure:
            if isinstance(failure, RuntimeError) and "allocate memory" not in str(failure):
                raise
            message = f"{self.file.name} needs more memory than there is to simulate it"
            raise error(Code.NO_RESOURCES, message) from failure

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the variant that the inputs' shapes fit."""
        names, refusals = self.file.entry_names, []
        for name in names:
            try:
                self[name].check_inputs(args, kwargs)
            except NpuccError as refusal:
                refusals.append(refusal)
            else:
                with self._short_of_memory():
                    return self[name](args, kwargs)
        if len({str(each) for each in refusals}) == 1:
            raise refusals[0]
        message = (
            f"the inputs fit none of the artifact's variants ({'; '.join(names)}):"
            f" {refusals[0].diagnostics[0].message}"
        )
        raise error(Code.BAD_INPUT, message, help="compile the model again with these --shapes too")
