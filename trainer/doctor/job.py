"""The `doctor` function and the `ctrforge doctor` command."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrforge.cli import Command
from ctrforge.errors import OutputError
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import local_path, read_json, writing
from ctrforge.settings import takes
from trainer.doctor import reference, report
from trainer.doctor.children import ChildRunner
from trainer.doctor.machine import check_machine, check_versions
from trainer.doctor.model_check import ModelCheck, prepare_data, step_names
from trainer.doctor.settings import DoctorSettings
from trainer.doctor.steps import StepLog

RESULT_FILE = "doctor.json"


@takes(DoctorSettings)
def doctor(**settings: Any) -> dict[str, Any]:
    """Checks on generated rows that this machine can train, resume, save and score.

    Returns `ok` and the `steps`, each with its status. A step that fails is reported there, and raises
    nothing.
    """
    chosen = DoctorSettings.from_values(settings)
    started = time.perf_counter()
    steps = StepLog()
    output = None if chosen.output is None else local_path(chosen.output)
    if output:
        check_report_is_ours(output)
        with writing(output):  # now, so that a wrong path doesn't waste the checks
            output.mkdir(parents=True, exist_ok=True)

    steps.add(check_versions())
    model_steps = [name for model in reference.LOGITS for name in step_names(model)]
    with tempfile.TemporaryDirectory(prefix="ctrforge-doctor-") as folder:
        children = ChildRunner(Path(folder), chosen.time_limit)
        if (engine := check_machine(chosen, children, steps)) is None:
            steps.skip(["preprocess", *model_steps], "no engine can start")
        elif not prepare_data(children, engine, steps):
            steps.skip(model_steps, "there is no data")
        else:
            for position, model in enumerate(reference.LOGITS):
                # The preflight check would make any failure look like a failure of training. So it is on
                # only once the first model has passed every step, and is then tested too.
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


def check_report_is_ours(output: Path) -> None:
    """Refuses an output folder in which a file has the report's name, but is no report of the doctor's."""
    file = output / RESULT_FILE
    if not os.path.lexists(file):
        return
    with contextlib.suppress(OutputError):
        if {"ok", "engine", "steps"} <= read_json(file, OutputError).keys():
            return
    raise OutputError(f"{file} is not a report of the doctor's, and would be lost. Choose another --output.")


class _DoctorCommand(Command):
    """A command that prints the doctor's report, and exits with 1 if a step failed."""

    def render(self, result: Mapping[str, Any]) -> str:
        return report.render(result)

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return 0 if result["ok"] else 1


command = _DoctorCommand(
    "doctor",
    "Check that this machine can train, resume, save and score.",
    DoctorSettings,
    doctor,
    example="ctrforge doctor --engine embedded --output report",
)
