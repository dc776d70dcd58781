"""The files' format numbers. A file opens only in a version that writes the same number."""

FORMAT = 0  # of .nxq
NIR_FORMAT = 0
