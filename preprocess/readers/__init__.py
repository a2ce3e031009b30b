"""Reads raw files and in-memory tables as blocks of rows."""
