"""Sizes a preprocessing job's boot disk, which holds its scratch files, from the sizes of its raw files."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from ctrforge.errors import DataError
from ctrforge.io import bucket, mirror
from ctrforge.io.bigquery import is_table
from ctrforge.io.paths import local_path
from ctrforge.log import log
from preprocess.readers.folders import PARQUET_KINDS, find_files
from preprocess.readers.formats import COMPRESSION_SUFFIXES
from vertex.jobs.settings import MAX_DISK_GB, MIN_DISK_GB, JobSettings

_SCRATCH_PER_RAW_BYTE = 1.2
# An allowance for the system and the image.
_RESERVED_GB = 50
# A listing gives only the stored size, so a compressed file is assumed to expand this much.
_EXPANSION = {f".{suffix}": 5 for suffix in (*COMPRESSION_SUFFIXES, *PARQUET_KINDS)}


def preprocessing_disk_gb(settings: JobSettings, raw_urls: Sequence[str]) -> int:
    """The boot disk's size: --disk_size_gb if given, else enough for these inputs' scratch files."""
    chosen = settings.disk_size_gb
    if settings.dry_run:
        if not chosen:
            log.info("a submission would size the boot disk from the raw files, which a dry run doesn't list")
        return chosen or MIN_DISK_GB
    sizes = [_uncompressed_bytes(url) for url in raw_urls]
    scratch_gb = math.ceil(_SCRATCH_PER_RAW_BYTE * sum(size or 0 for size in sizes) / 1e9)
    needed = _RESERVED_GB + scratch_gb
    disk = chosen or min(max(needed, MIN_DISK_GB), MAX_DISK_GB)
    if needed > disk:
        log.warning(
            f"the boot disk has {disk:,} GB, and preprocessing these files may need {needed:,} GB. "
            "If the job runs out of space, raise --disk_size_gb, or preprocess fewer files at a time."
        )
    elif None in sizes and not chosen:
        log.warning(
            f"some raw files can't be listed from here, so the boot disk's {disk:,} GB may be too little. "
            f"Set --disk_size_gb to {_RESERVED_GB} plus {_SCRATCH_PER_RAW_BYTE} times their uncompressed GB."
        )
    elif not chosen:
        log.info(f"the boot disk gets {disk:,} GB, for up to about {scratch_gb:,} GB of scratch files")
    return disk


def _uncompressed_bytes(url: str) -> int | None:
    """Estimates the uncompressed size of the files at a URL, or returns None if they can't be listed."""
    if is_table(url):
        return None
    try:
        local_path(url)
    except DataError:  # the job's service account may have rights that the user lacks
        return None
    sizes = _stored_sizes(find_files(url))
    return sum(size * _EXPANSION.get(file.suffix.lower(), 1) for file, size in sizes.items())


def _stored_sizes(files: Sequence[Path]) -> dict[Path, int]:
    """Each file's size in the bucket, from one listing, without downloading any."""
    common = mirror.object_name(Path(os.path.commonpath(files)))
    if common is None:  # the bucket is mounted
        return {file: file.stat().st_size for file in files}
    listed = bucket.sizes(common)
    return {file: listed.get(str(mirror.object_name(file)), 0) for file in files}
