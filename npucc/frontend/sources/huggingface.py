"""A Transformers model as a SOURCE, and how one is opened by its id or from a folder."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from npucc.artifact.signature import Program
from npucc.data.preprocessor import Preprocessor
from npucc.frontend.capture import result_shapes
from npucc.frontend.sources.base import Call, Captured, Request, Source
from npucc.frontend.sources.module import ModuleSource
from npucc.hf.hub import home_of
from npucc.hf.key_mapping import stored_paths
from npucc.hf.loading import can_generate, dummy_inputs_for, load
from npucc.hf.processors import Processors, config_fields
from npucc.hf.tasks import task_of
from npucc_ir.diagnostics import Code, Diagnostic, count, error
from npucc_ir.graph import with_ingredients
from npucc_ir.origin import Origin
from npucc_ir.tensors import Weight
from npucc_ir.types import Shape


@dataclass
class HuggingFaceSource(ModuleSource):
    missing: Collection[str] = ()  # the weights that its checkpoint lacks
    notes: Sequence[Diagnostic] = ()  # on loading it
    name: str = ""  # the id or folder that it was opened by

    def capture(self, call: Call) -> Captured:
        program, warnings = super().capture(call)
        self._require_weights(program)
        spelled = stored_paths(self.model)
        for node in program.graph.nodes:
            if (site := node.origin.site).module in spelled:
                node.origin = Origin(replace(site, stored_module=spelled[site.module]))
        return program, [*warnings, *self.notes, *self._processors.problems()]

    def _require_weights(self, program: Program) -> None:
        """A checkpoint may lack weights that only training reads."""
        constants = with_ingredients(program.graph.constants()) if self.missing else ()
        read = {value.data.name for value in constants if isinstance(value.data, Weight)}
        if lacking := [name for name in self.missing if name in read]:
            message = (
                f"can't load the model {self.name}: the checkpoint lacks"
                f" {count(len(lacking), 'weight')} that the model reads, such as {lacking[0]}"
            )
            raise error(Code.BAD_SOURCE, message, help="--dry-run needs only its config.json")

    @cached_property
    def _processors(self) -> Processors:
        model = self.model
        # The type is filled in as a model is loaded, and would make equal models' files differ.
        is_config = hasattr(model.config, "to_json_string")
        config = config_fields(model.config, "dtype", "torch_dtype") if is_config else {}
        return Processors(home_of(model), config)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        classes = [each.__name__ for each in type(self.model).__mro__]
        return Preprocessor(None, self._processors, task_of(classes, self._processors.config))

    def complete_shapes(self, shapes: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """Give the tokens' companions, such as their mask, the tokens' new shape."""
        own = {n: t.shape for n, t in self.example.items() if isinstance(t, Tensor)}

        def first_like(shape: Shape) -> str:  # a processor may give a picture's mask first
            return min(own, key=lambda name: len(own[name]) != len(shape), default="")

        named = {name or first_like(shape): shape for name, shape in shapes.items()}
        leader = next((n for n in ("input_ids", "input_values") if n in named and n in own), "")
        companions = ("attention_mask", "token_type_ids", "position_ids") if leader else ()
        for name in companions:
            if own.get(name) == own[leader]:
                named.setdefault(name, named[leader])
        return named

    def require_generative(self) -> None:
        if not can_generate(self.model):
            super().require_generative()


def open_pretrained(name: str, request: Request) -> Source:
    """Open an id or a folder. Unless a task or inputs are given, a language model generates."""
    loaded = load(name, request.weights, request.trust, request.revision)
    source = HuggingFaceSource(**loaded._asdict(), is_from_files=True, name=name)
    model = source.model
    if not request.has_inputs:
        source.generates = request.task != "forward" and can_generate(model)
        if not source.generates:
            source.kwargs = dummy_inputs_for(model, home_of(model)).inputs(result_shapes)
            source.is_made_up = True
    return source
