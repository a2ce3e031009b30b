"""HugeCTR's Python API on the embedded engine, for existing scripts. See docs/scripts.md."""
