"""The errors that a HugeCTR script sees, with the exception types that it expects to catch."""

import contextlib
from collections.abc import Iterator

from ctrforge.errors import CtrforgeError


class ScriptError(CtrforgeError, RuntimeError):
    """An error in a call to HugeCTR's API. It is a RuntimeError, as all of HugeCTR's errors are."""


class UnsupportedError(ScriptError, AttributeError):
    """A script uses a HugeCTR feature that `ctrforge run` lacks.

    It is also an AttributeError, so that `hasattr` can probe for the feature.
    """


def unsupported(feature: str) -> UnsupportedError:
    """The error for a HugeCTR feature that `ctrforge run` lacks."""
    return UnsupportedError(f"{feature} is not supported by `ctrforge run`. See docs/scripts.md for what is.")


@contextlib.contextmanager
def as_script_errors() -> Iterator[None]:
    """Re-raises any other ctrforge error as a ScriptError, with the same message and exit code."""
    try:
        yield
    except ScriptError:
        raise
    except CtrforgeError as error:
        script_error = ScriptError(str(error))
        script_error.exit_code = error.exit_code
        raise script_error from error
