"""Verifies an artifact that generates: each step's logits, along the model's own continuation."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npucc.api import Artifact
from npucc.artifact.generation import Generation
from npucc.debug.verify.outputs import OutputChecker, eagerly, mismatch
from npucc.debug.verify.results import Verification
from npucc.frontend.sources.base import Source
from npucc.hf.chat import Chat
from npucc_ir.diagnostics import Code, error

_STEPS = 8
_PROMPT = "Explain in a few sentences why the sky is blue, and why it turns red at sunset."


def verify_generation(
    artifact: Artifact,
    generation: Generation,
    source: Source,
    prompt: str | None,
    has_inputs: bool,
    tolerance: float | None,
) -> Verification:
    """Compare each step's logits. By default a model that sees gets a picture, others a text."""
    if not hasattr(source.model, "generate"):
        raise error(Code.MISMATCH, "the artifact generates text, and the source can't")
    model = source.model.eval()
    inputs = {name: each for name, each in source.example.items() if isinstance(each, Tensor)}
    if prompt is not None or not (has_inputs or generation.towers or not generation.files):
        chat = Chat.from_files(artifact._file.files, generation.config, has_images=False)
        inputs = chat.inputs(_PROMPT if prompt is None else prompt, [], lambda _: 0)
    if "input_ids" not in inputs:
        raise error(Code.BAD_INPUT, "the inputs hold no input_ids")
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    actual = [artifact.prefill(**inputs)]
    length = inputs["input_ids"].shape[1]
    settings = {"do_sample": False, "num_beams": 1, "output_logits": True}
    steps = min(_STEPS, generation.max_context - length + 1)
    continued = eagerly(
        lambda: model.generate(
            **inputs, **settings, max_new_tokens=steps, return_dict_in_generate=True
        )
    )
    actual += [artifact.decode([token])[0] for token in continued.sequences[0, length:-1].tolist()]
    expected = [each[0] for each in continued.logits]
    outputs = OutputChecker.of(artifact.report, tolerance).checks(
        *(_centred(logits, model.dtype) for logits in (actual, expected))
    )
    failure = mismatch(outputs, "compile with --task forward, which is verified node by node")
    return Verification(passed=not failure, outputs=outputs, diagnostics=failure)


def _centred(steps: Sequence[Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Subtract each step's mean. Softmax is blind to a shift, so that must not count."""
    return {f"logits.{n}": (each - each.mean()).to(dtype) for n, each in enumerate(steps)}
