"""Checks all steps of a spec before the first one runs."""

import contextlib
import datetime
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path

from ctrforge.errors import CtrforgeError, SettingsError
from ctrforge.log import log
from inference.commands.evaluate import refuse_settings_of_other_tasks
from inference.evaluation.gates import Gates
from vertex.pipeline.spec import Config, Spec


def step_configs(spec: Spec, folder: str) -> dict[str, Config]:
    """Each command's config for a run in `folder` that starts from scratch, and that has a baseline."""
    data = f"{folder}/data"
    first = {} if spec.trainer == "auto" else {"preprocess": spec.preprocess_config(None)}
    return {
        **first,
        spec.trainer: spec.training_config(data, None),
        "evaluate": spec.evaluate_config(data, f"{folder}/model", f"{folder}/baseline"),
    }


@contextlib.contextmanager
def checking(file: str, section: str, config: Mapping[str, object] | None = None) -> Iterator[list[str]]:
    """Yields the flags that name a temporary file of `config`. An error gets the spec's file and section."""
    with tempfile.TemporaryDirectory(prefix="ctrforge-") as folder:
        temporary = Path(folder, "config.json")
        temporary.write_text(json.dumps(config), "ascii")
        try:
            yield ["--config", str(temporary)]
        except CtrforgeError as error:
            message = str(error).replace(f"{temporary}: ", "").replace(str(temporary), file)
            place = "`train` or `tune`" if section == "tune" else f"`{section}`"  # the trials run `train`
            raise SettingsError(f"{file}, in {place}: {message}") from None


def check_gates(spec: Spec, file: str) -> None:
    """Refuses the gates that can't judge the spec's model, if the spec says which task that has."""
    if spec.reading.get("regression") is True:
        with checking(file, "evaluate"):
            refuse_settings_of_other_tasks(spec.section("evaluate"), "regression", "the spec's model")


def warn_of_risks(spec: Spec, file: str) -> None:
    """Warns of what is allowed but seldom meant. The spec's date must not be filled in yet."""
    if not spec.section("evaluate").keys() & {gate.name for gate in fields(Gates)}:
        example = "max_rmse" if spec.reading.get("regression") else "min_auc"
        log.warning(
            f"{file} has no gate, so any model is put in service. Give `evaluate` one, such as `{example}`."
        )
    days = (spec.on(datetime.date(2024, 1, day)).reading["train"] for day in (1, 2))
    first, second = (set(map(str, paths if isinstance(paths, list) else [paths])) for paths in days)
    if spec.content["warm_start"] and first != second and first & second:
        log.warning(
            f"{file}: each warm start trains again on files that the model has seen, which overfits. "
            "Give `train` only the new day's rows."
        )
