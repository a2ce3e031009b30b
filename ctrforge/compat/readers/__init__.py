"""HugeCTR's data readers: Parquet, Norm, Raw and RawAsync."""
