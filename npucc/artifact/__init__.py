"""The `.nxq` file: what it holds, and how it is written and read. Nothing here needs torch."""
