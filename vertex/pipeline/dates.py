"""Fills a run's date into a spec's texts, as in `logs/{date-1:%Y/%m/%d}` or `{date-7..date-1}`."""

import datetime
import re
from typing import Any

from ctrforge.errors import SettingsError

_DAY = r"date([-+]\d{1,4})?"
_PLACEHOLDER = re.compile(rf"\{{{_DAY}(\.\.{_DAY})?(?::([^{{}}]+))?\}}")


def with_date(value: Any, date: datetime.date) -> Any:
    """A copy of JSON data with the date filled in. A text with a range of days becomes a list of texts."""
    if isinstance(value, dict):
        return {name: with_date(item, date) for name, item in value.items()}
    if isinstance(value, list):
        filled = [(item, with_date(item, date)) for item in value]
        return [
            each
            for item, new in filled
            for each in (new if isinstance(item, str) and isinstance(new, list) else [new])
        ]
    return _filled(value, date) if isinstance(value, str) else value


def _filled(text: str, date: datetime.date) -> str | list[str]:
    if re.search(r"\{\s*date", _PLACEHOLDER.sub("", text)):
        raise SettingsError(
            f"the date in {text!r} can't be read.",
            "Write it like {date}, {date-1:%Y/%m/%d} or {date-7..date-1}.",
        )
    ranges = {(int(found[1] or 0), int(found[3] or 0)) for found in _PLACEHOLDER.finditer(text) if found[2]}
    if len(ranges) > 1 or any(first > last for first, last in ranges):
        raise SettingsError(f"{text!r} must have one range of days, from the earlier day to the later.")

    def on(day_in_range: int) -> str:
        def fill(found: re.Match[str]) -> str:
            days = day_in_range if found[2] else int(found[1] or 0)
            return (date + datetime.timedelta(days)).strftime(found[4] or "%Y-%m-%d")

        return _PLACEHOLDER.sub(fill, text)

    for first, last in ranges:
        return list(dict.fromkeys(map(on, range(first, last + 1))))
    return on(0)
