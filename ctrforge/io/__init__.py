"""Paths, buckets, and the safe replacement of files and folders."""
