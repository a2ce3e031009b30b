"""Faults as a HugeCTR script expects to catch them."""

import contextlib
from collections.abc import Iterator

from ctrforge.errors import CtrforgeError


class ScriptError(CtrforgeError, RuntimeError):
    """HugeCTR raises RuntimeError for everything."""


class UnsupportedError(ScriptError, AttributeError):
    """Also an AttributeError, so that `hasattr` can probe for a feature."""


def unsupported(feature: str) -> UnsupportedError:
    return UnsupportedError(f"{feature} is not supported by `ctrforge run`. See docs/scripts.md for what is.")


@contextlib.contextmanager
def as_script_errors() -> Iterator[None]:
    try:
        yield
    except ScriptError:
        raise
    except CtrforgeError as error:
        fault = ScriptError(str(error))
        fault.exit_code = error.exit_code
        raise fault from error
