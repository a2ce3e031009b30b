"""The errors that ctrforge reports, and helpers for their messages. A message gives a cause and a remedy."""

import difflib
from collections.abc import Iterable, Sequence

# Maps each temporary folder to the text that messages show in its place, such as "gs://".
PATH_ALIASES: dict[str, str] = {}

# Other tools' names for a setting, and the settings here that they may mean, the likeliest first.
_SETTING_SYNONYMS = {
    "learning_rate": ("lr",),
    "epochs": ("num_epochs",),
    "max_epochs": ("num_epochs",),
    "num_train_epochs": ("num_epochs",),
    "steps": ("max_iter",),
    "max_steps": ("max_iter",),
    "iterations": ("max_iter",),
    "eval_steps": ("eval_interval",),
    "logging_steps": ("display_interval",),
    "save_steps": ("snapshot_interval",),
    "gradient_accumulation_steps": ("accumulate_batches",),
    "early_stopping": ("patience",),
    "monitor": ("metric",),
    "amp": ("precision",),
    "fp16": ("precision",),
    "bf16": ("precision",),
    "mixed_precision": ("precision",),
    "random_state": ("seed",),
    "n_jobs": ("num_workers", "threads"),
    "n_trials": ("max_trial_count",),
    "embedding_dim": ("dim", "factors"),
    "embedding_size": ("dim", "factors"),
    "embedding_vec_size": ("dim", "factors"),
    "hidden_units": ("hidden", "layers", "top"),
    "output_dir": ("output", "model_dir"),
    "output": ("model_dir",),
    "out": ("output", "model_dir"),
    "save_dir": ("output", "model_dir"),
    "log_dir": ("tensorboard_dir",),
    "model": ("model_dir",),
    "input": ("data", "train", "train_data"),
    "data": ("train", "train_data"),
    "test_data": ("data", "valid", "valid_data"),
    "eval_data": ("data", "valid", "valid_data"),
    "test_size": ("valid_fraction",),
    "validation_split": ("valid_fraction",),
    "target": ("label",),
    "target_column": ("label",),
    "cats": ("categorical",),
    "conts": ("continuous",),
    "numerical": ("continuous",),
    "sep": ("separator",),
    "delimiter": ("separator",),
    "location": ("region",),
}


def as_typed(text: object) -> str:
    """A message or path with each temporary folder replaced by what the user typed, such as `gs://`."""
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


class AccessError(SettingsError, DataError, ModelError, OutputError):
    """A path can't be followed or read. It may name a config file, data, a model or an output."""


class EngineError(CtrforgeError):
    """The engine that trains or scores failed, for a reason other than the user's input."""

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
    """Training diverged at `step`: the loss grew out of bounds, or scores stopped being finite."""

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
    """The error for a `feature` whose optional dependencies, the pip extra `extra`, are not installed."""
    return SettingsError(
        f"{feature} needs the `{extra}` extra. In ctrforge's checkout, run `pip install -e '.[{extra}]'`."
    )


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that proposes the known name nearest to a misspelt one. It is empty if none is near."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def setting_suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that proposes the setting meant by a misspelt name or by another tool's name for it.

    `known` holds the names or the flags that the command has. Without a near one, the result is empty.
    """
    settings = {setting.lstrip("-"): setting for setting in known}
    proposals = dict(settings)
    for synonym, meanings in _SETTING_SYNONYMS.items():
        for meaning in meanings:
            if meaning in settings:
                proposals.setdefault(synonym, settings[meaning])
    close = difflib.get_close_matches(name.lstrip("-").lower(), list(proposals), n=1, cutoff=0.7)
    return f" Did you mean {proposals[close[0]]}?" if close else ""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names joined for a message, cut short when there are many."""
    shown = [str(name) for name in names]
    rest = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "none"
