"""`.pt2` files, run as torch calls.

`torch.export.load` is never used: it unpickles without restriction, evaluates shape expressions and
guards as Python, and loads compiled libraries. The file's JSON is interpreted instead.
"""
