"""Working with NVTabular itself."""
