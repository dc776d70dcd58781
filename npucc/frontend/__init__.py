"""From a model as its author wrote it to the IR: load, capture into FX, import."""
