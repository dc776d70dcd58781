"""The values from which on a number counts as a sentinel, and not as data."""

from __future__ import annotations

# A value this large stands for infinity: adding it leaves nothing of a score.
SENTINEL = 1e30
# On its way to a softmax a value is a sentinel much sooner: older models mask with -10000.
MASK_SENTINEL = -9e3
