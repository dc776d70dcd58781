"""The support desk's tools: verify an artifact, and save, redact or reduce a graph."""
