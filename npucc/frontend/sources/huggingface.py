"""A Transformers model as a SOURCE, and how one is opened by its id or from a folder."""

from __future__ import annotations

from dataclasses import replace

from npucc.frontend.capture import result_shapes
from npucc.frontend.sources.base import Call, Captured, Request, Source
from npucc.frontend.sources.module import ModuleSource
from npucc.hf.checkpoint import stored_paths
from npucc.hf.loading import can_generate, dummy_inputs_for, load
from npucc.hf.preprocess import Preprocessor
from npucc_ir.origin import Origin


class HuggingFaceSource(ModuleSource):
    def capture(self, call: Call) -> Captured:
        program, warnings = super().capture(call)
        spelled = stored_paths(self.model)
        for node in program.graph.nodes:
            if (site := node.origin.site).module in spelled:
                node.origin = Origin(replace(site, stored_module=spelled[site.module]))
        return program, warnings

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.model)

    def require_generative(self) -> None:
        if not can_generate(self.model):
            super().require_generative()


def open_pretrained(name: str, request: Request) -> Source:
    """Open an id or a folder. Unless a task or inputs are given, a language model generates."""
    model, loaders, float_modules = load(name, request.weights, request.trust)
    source = HuggingFaceSource(
        model, is_from_files=True, float_modules=float_modules, loaders=loaders
    )
    if not request.has_inputs:
        source.generates = request.task != "forward" and can_generate(model)
        if not source.generates:
            source.kwargs = dummy_inputs_for(model, name).inputs(result_shapes)
    return source
