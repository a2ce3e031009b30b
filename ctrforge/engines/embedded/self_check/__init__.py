"""The check of the Triton path against the reference path, which a job on a GPU makes before it starts."""
