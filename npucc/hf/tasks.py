"""Tells a Transformers model's task by its class, as the name of the metric that scores it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from transformers.models.auto import modeling_auto

from npucc.options.declare import one_or_many

# Each task's kinds of model, as in Transformers' MODEL_FOR_..._MAPPING_NAMES.
_KINDS = {
    "detections": ["OBJECT_DETECTION"],
    "transcript": ["CTC"],
    "top-1": [
        "IMAGE_CLASSIFICATION",
        "VIDEO_CLASSIFICATION",
        "AUDIO_CLASSIFICATION",
        "SEQUENCE_CLASSIFICATION",
        "MULTIPLE_CHOICE",
        "QUESTION_ANSWERING",
    ],
    "labels": [
        "TOKEN_CLASSIFICATION",
        "AUDIO_FRAME_CLASSIFICATION",
        "SEMANTIC_SEGMENTATION",
        "MASKED_LM",
    ],
}
_GENERATING = ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"]


def task_of(classes: Collection[str], config: Mapping[str, Any]) -> str:
    """The task of a model that is one of `classes`; empty if no metric fits it."""

    def is_in(mapping: str) -> bool:
        listed = getattr(modeling_auto, mapping, {}).values()
        return any(name in classes for each in listed for name in one_or_many(each))

    for task, kinds in {"tokens": _GENERATING, **_KINDS}.items():
        if any(is_in(f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in kinds):
            picks_one = config.get("problem_type") in (None, "single_label_classification")
            return task if picks_one else ""
    return "embedding" if is_in("MODEL_MAPPING_NAMES") else ""
