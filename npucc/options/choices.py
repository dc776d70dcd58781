"""The words that options choose among. The command line needs these and nothing heavier."""

from typing import Literal

Allocator = Literal["optimal", "greedy"]
Scheme = Literal["auto", "w8a8", "w8a16", "w4a8", "w4a16", "none"]
Observer = Literal["minmax", "percentile", "mse"]
Preset = Literal["classification", "vision-transformer", "llm", "multimodal"]
Task = Literal["generate", "forward"]
WindowAttention = Literal["causal", "bidirectional"]
