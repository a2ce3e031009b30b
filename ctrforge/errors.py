"""The faults that ctrforge reports. Each message gives the cause and the remedy."""

import difflib
from collections.abc import Iterable, Sequence

# Temporary folders that stand for something that the user named.
PATH_ALIASES: dict[str, str] = {}


def as_typed(text: object) -> str:
    """A message or path in the user's terms."""
    shown = str(text)
    for folder, alias in PATH_ALIASES.items():
        shown = shown.replace(folder, alias)
    return shown


class CtrforgeError(Exception):
    """Base of every error that a command reports without a traceback.

    Raise it with the whole message, or with a `cause` and a `remedy` where other code needs them apart.
    """

    exit_code = 2

    @property
    def cause(self) -> str:
        return as_typed(self.args[0]) if self.args else ""

    @property
    def remedy(self) -> str:
        return as_typed(" ".join(map(str, self.args[1:])))

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}" if self.remedy else self.cause


class SettingsError(CtrforgeError):
    """A flag, argument or config file is wrong, or asks for something unavailable."""


class UnknownFlagError(SettingsError):
    """A command line has a flag that the command does not know."""


class NoGpuError(SettingsError):
    """The settings need a GPU, and this process can't see one."""


class GraphError(CtrforgeError):
    """A model's layers don't fit together."""


class DataError(CtrforgeError):
    """A raw file, dataset or workflow can't be used."""


class WorkflowMismatchError(DataError):
    """Two datasets, or a dataset and a model, were made with different workflows."""


class ModelError(CtrforgeError):
    """A saved model is missing or damaged."""


class OutputError(CtrforgeError):
    """A result can't be written."""


class EngineError(CtrforgeError):
    """The engine itself failed."""

    exit_code = 1


class AfterTrainingError(EngineError):
    """Training ended and a model is saved in `model_dir`, but the `failed_steps` after training failed."""

    exit_code = 4

    def __init__(self, message: str, model_dir: str, failed_steps: Sequence[str]) -> None:
        super().__init__(message, model_dir, failed_steps)
        self.model_dir = model_dir
        self.failed_steps = tuple(failed_steps)

    @property
    def remedy(self) -> str:
        return ""


class JobError(CtrforgeError):
    """A job or study that ctrforge started did not succeed, or its service failed."""

    exit_code = 1


class DivergedError(CtrforgeError):
    """Training blew up at `step`."""

    exit_code = 1

    def __init__(self, step: int, symptom: str) -> None:
        super().__init__(step, symptom)
        self.step = step
        self.symptom = symptom

    @property
    def cause(self) -> str:
        return f"training diverged at step {self.step}: {self.symptom}."

    @property
    def remedy(self) -> str:
        return "Lower --lr, and check that the continuous columns are scaled."


def cause_of(error: BaseException) -> str:
    """An exception's message as one or more whole sentences, to quote in another message."""
    text = " ".join(str(error).split()).rstrip(".")
    return f"{text}." if isinstance(error, CtrforgeError) else f"{type(error).__name__}: {text}."


def missing_extra(feature: str, extra: str) -> SettingsError:
    return SettingsError(
        f"{feature} needs the `{extra}` extra. In ctrforge's checkout, run `pip install -e '.[{extra}]'`."
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence proposing the nearest known name, or nothing."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names joined for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "none"
