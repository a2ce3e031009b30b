"""A fitted workflow compiled for a few rows at a time, which gives exactly the features of training.

`workflow.py` writes the rows as MessagePack, and one call of `kernel.py` runs `program.py` on them. The
kernel handles only plain values. It defers all others, bad ones too, to training's code, in `deferred.py`.
"""
