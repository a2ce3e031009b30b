"""`ctrforge doctor`."""

import json
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrforge.cli import Command
from ctrforge.io.paths import local_path, replacing_file, writing
from ctrforge.settings import takes
from trainer.doctor import reference, report
from trainer.doctor.children import Children
from trainer.doctor.machine import check_machine, check_versions
from trainer.doctor.model_check import ModelCheck, prepare_data, step_names
from trainer.doctor.settings import DoctorSettings
from trainer.doctor.steps import Steps

RESULT_FILE = "doctor.json"


@takes(DoctorSettings)
def doctor(**settings: Any) -> dict[str, Any]:
    """Checks that this machine can train, resume, save and score, on generated rows.

    Returns `ok` and the `steps`. A step that fails is reported there, and raises nothing.
    """
    chosen, started, steps = DoctorSettings.from_values(settings), time.perf_counter(), Steps()
    output = None if chosen.output is None else local_path(chosen.output)
    if output:
        with writing(output):  # now, so that a wrong path doesn't waste the checks
            output.mkdir(parents=True, exist_ok=True)

    steps.add(check_versions())
    model_steps = [name for model in reference.LOGITS for name in step_names(model)]
    with tempfile.TemporaryDirectory(prefix="ctrforge-doctor-") as folder:
        children = Children(Path(folder), chosen.time_limit)
        if (engine := check_machine(chosen, children, steps)) is None:
            steps.skip(["preprocess", *model_steps], "no engine can start")
        elif not prepare_data(children, engine, steps):
            steps.skip(model_steps, "there is no data")
        else:
            for position, model in enumerate(reference.LOGITS):
                # A run's trial save and load would turn any fault into one of training. So it is on only
                # once the first model has passed those steps, and is then proved too.
                preflight = position > 0 and steps.ok
                ModelCheck(model, engine, chosen.engine_flags, children, steps, preflight).run()

    result = {
        "ok": steps.ok,
        "engine": engine and engine.name,
        "device": engine and engine.device,
        "seconds": round(time.perf_counter() - started, 1),
        "steps": steps.records,
    }
    if output:
        with replacing_file(output / RESULT_FILE) as stream:
            stream.write(json.dumps(result, indent=2).encode() + b"\n")
    return result


class _DoctorCommand(Command):
    def render(self, result: Mapping[str, Any]) -> str:
        return report.render(result)

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return 0 if result["ok"] else 1


command = _DoctorCommand(
    "doctor", "Check that this machine can train, resume, save and score.", DoctorSettings, doctor
)
