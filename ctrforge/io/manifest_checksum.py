"""A checksum that a JSON record keeps of its own entries, by which an edit is detected.

It guards against mistakes, and not against forgery. The first release stored none.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

CHECKSUM_KEY = "checksum"


def with_checksum(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with a checksum of its other entries, in place of any that it had."""
    entries = {name: value for name, value in record.items() if name != CHECKSUM_KEY}
    # The round trip makes every key text, as it will be when the record is read back.
    canonical = json.dumps(json.loads(json.dumps(entries)), sort_keys=True)
    return {**entries, CHECKSUM_KEY: hashlib.sha256(canonical.encode()).hexdigest()}


def is_edited(record: Mapping[str, Any]) -> bool:
    """Whether a record has a checksum that its entries don't match. Spacing and key order don't count."""
    return CHECKSUM_KEY in record and record[CHECKSUM_KEY] != with_checksum(record)[CHECKSUM_KEY]
