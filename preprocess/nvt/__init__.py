"""Interoperation with NVTabular: fitting a workflow with it, and importing its vocabularies."""
