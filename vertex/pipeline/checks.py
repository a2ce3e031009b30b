"""Checks all steps of a spec before the first one runs."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from ctrforge.errors import CtrforgeError, SettingsError
from ctrforge.log import log
from vertex.pipeline.spec import GATES, Config, Spec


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
            message = str(error).removeprefix(f"{temporary}: ")
            raise SettingsError(f"{file}, in `{section}`: {message}") from None


def warn_without_gates(spec: Spec, file: str) -> None:
    if not spec.section("evaluate").keys() & set(GATES):
        log.warning(
            f"{file} has no gate, so any model is put in service. Give `evaluate` one, such as `min_auc`."
        )
