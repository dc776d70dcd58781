"""The files' format numbers. docs/formats.md specifies both formats.

Whoever raises one must go on reading the earlier formats: tests/formats holds files of each.
"""

FORMAT = 1  # of .nxq
NIR_FORMAT = 1
