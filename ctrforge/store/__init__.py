"""Folders on disk: safe replacement, manifests and model files."""
