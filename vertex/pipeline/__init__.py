"""Pipelines from a log to a model in service, on this machine (`local.py`) or on Vertex AI (`remote.py`)."""
