"""Samples for when the user gives none. They are made to be like real use."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from npucc.core.sentinels import MASK_SENTINEL
from npucc.data.items import Arguments, Item, Prompt, RunningText, Sound
from npucc.data.json_lines import records
from npucc.hf.dummy_inputs import synthetic_picture
from npucc.interp.pytree import named_tensors, with_tensors
from npucc.util.text_files import read_text

_HERE = Path(__file__).parent
_PICTURES = 8
_CLIPS = 8
_RANDOM_SAMPLES = 8
_SIDE = 448
_LEAVES = 3000
_RATE = 16000
DESCRIBE = "Describe this image."  # the prompt for a picture that comes without one
# For `verify`, which must not be shown what calibration has seen.
_UNSEEN_SENTENCES = (
    "Charles Darwin sailed from Plymouth on HMS Beagle, and reached the Galápagos Islands in 1835.",
    "The service was slow, but the food was worth the wait.",
    "Is the museum open on Sundays?",
)
UNSEEN_PROMPTS = (
    "Explain in a few sentences how bees make honey.",
    "Describe how to plant a tree.",
    "What is a computer's memory for?",
    "Write a few lines about a city at night.",
)


def calibration_items(kinds: Collection[str]) -> Iterator[Item]:
    if "sound" in kinds:
        yield from (Sound(f"built-in clip {n}", babble(n), _RATE) for n in range(1, _CLIPS + 1))
    elif "pictures" in kinds:
        for n in range(1, _PICTURES + 1):  # half are like photos, and half span all shades
            image = dead_leaves(n) if n % 2 else synthetic_picture((_SIDE, _SIDE), n)
            yield Prompt(f"built-in picture {n}", images=[image])
    elif "text" in kinds:
        yield RunningText("the built-in text", read_text(_HERE / "sentences.txt"))


def chats() -> Iterator[Prompt]:
    """Questions with their answers: prose, lists, figures, code and other scripts."""
    for line in records(_HERE / "chats.jsonl"):
        yield Prompt(f"built-in chat {line.line}", line.text, turns=line.turns)


def unseen_items(kinds: Collection[str]) -> list[Item]:
    if "sound" in kinds:
        return [Sound("a made-up clip", babble(0), _RATE)]
    if "pictures" in kinds:
        return [Prompt("a made-up picture", images=[dead_leaves()])]
    return [Prompt(repr(text), text) for text in _UNSEEN_SENTENCES if "text" in kinds]


def random_items(example: Mapping[str, Any], number: int = _RANDOM_SAMPLES) -> Iterator[Item]:
    """Draw samples with the example's mean and spread. Integers and masks stay as they are."""
    generator = torch.Generator().manual_seed(0)

    def drawn(own: Tensor) -> Tensor:
        is_data = own.is_floating_point() and not own.is_meta and own.numel() > 1
        if not (is_data and own.abs().max() < -MASK_SENTINEL):
            return own
        spread, mean = torch.std_mean(own.detach().float().cpu())
        return (torch.randn(own.shape, generator=generator) * (spread or 1) + mean).to(own.dtype)

    for n in range(number):
        tensors = map(drawn, named_tensors(dict(example)).values())
        yield Arguments(f"sample {n}", with_tensors(dict(example), tensors))


def dead_leaves(seed: int = 0) -> Image.Image:
    """Draw discs whose sizes follow a power law, which have the statistics of a photograph."""
    random, canvas = np.random.default_rng(seed), Image.new("RGB", (_SIDE, _SIDE), "gray")
    draw = ImageDraw.Draw(canvas)
    for _ in range(_LEAVES):
        centre, radius = random.random(2) * _SIDE, min(6 / np.sqrt(random.random()), _SIDE / 2)
        shade = np.clip(random.normal(115, 55) + random.normal(0, 20, 3), 0, 255).astype(int)
        draw.ellipse([*(centre - radius), *(centre + radius)], fill=tuple(shade))
    return canvas.filter(ImageFilter.GaussianBlur(1))


def babble(seed: int) -> NDArray[np.float32]:
    """Make a few seconds of vowels, hisses and pauses, which have the dynamics of speech."""
    random, parts = np.random.default_rng(seed), []
    for _ in range(random.integers(8, 24)):
        time = np.arange(int(random.uniform(0.08, 0.3) * _RATE)) / _RATE
        pitch, formants = random.uniform(90, 260), random.uniform((250, 900), (850, 2600))
        tones = pitch * np.arange(1, 4000 // pitch)[:, None]
        gains = (1 / (1 + ((tones - formants) / 120) ** 2)).sum(1, keepdims=True)
        glide = time * (1 + random.normal(0, 0.1) * time)
        vowel = (gains * np.sin(2 * np.pi * tones * glide)).sum(0)
        sound = [vowel, vowel, random.normal(0, 0.3, len(time)), 0 * time][random.integers(4)]
        parts.append(sound * np.hanning(len(time)) * random.uniform(0.02, 0.2))
    wave = np.concatenate(parts)
    return (wave + random.normal(0, 0.001, len(wave))).astype(np.float32)
