"""Builds, submits and follows jobs on Vertex AI."""
