"""Runs a trial on this machine, through the image's entrypoint and with Vertex AI's variables for a trial."""

import contextlib
import json
import math
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from ctrforge.io import mirror
from ctrforge.io.paths import local_path, writing
from ctrforge.metrics.monitor import Monitor
from ctrforge.runtime.processes import end_with_parent, python_command
from vertex.tuning.space import as_flags
from vertex.tuning.trials import Trial


class TrialProcess:
    """A child process that trains one trial of a local study. Creating the object starts the process."""

    def __init__(
        self, trial: Trial, output: str, words: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self.trial = trial
        location = f"{output}/{trial.id}"
        folder = local_path(location).absolute()
        self.log_file = folder / "trial.log"
        self._metric_file = folder / "output.metrics"
        task = {"type": "workerpool0", "index": 0, "trial": trial.id}
        vertex_variables = {
            "AIP_MODEL_DIR": f"{location}/model/",
            "AIP_CHECKPOINT_DIR": f"{location}/checkpoints/",
            "AIP_TENSORBOARD_LOG_DIR": f"{location}/logs/",
            "CLOUD_ML_JOB_ID": "local",
            "CLOUD_ML_TRIAL_ID": trial.id,
            "CLOUD_ML_HP_METRIC_FILE": str(self._metric_file),
            "CLUSTER_SPEC": json.dumps({"cluster": {"workerpool0": ["localhost:2222"]}, "task": task}),
        }
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._metric_file.write_bytes(b"")
            with open(mirror.fetch(self.log_file), "ab") as log:
                self._process = subprocess.Popen(
                    [
                        *python_command("ctrforge.container.entrypoint", "main"),
                        "train",
                        *words,
                        *as_flags(trial.parameters),
                    ],
                    env={**os.environ, **environment, **vertex_variables},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # Ctrl-C then reaches the study alone, which asks for a checkpoint.
                    start_new_session=True,
                    preexec_fn=end_with_parent,
                )

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def was_pre_empted(self) -> bool:
        """Whether SIGTERM ended the process, in which case the trial can resume."""
        return self._process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM)

    def ask_to_stop(self) -> None:
        """Sends SIGTERM, on which the trainer saves a checkpoint and exits."""
        self._process.terminate()

    def wait(self) -> None:
        """Waits for the process to end, and uploads its log and metrics if they belong in a bucket."""
        self._process.wait()
        for file in (self.log_file, self._metric_file):
            mirror.publish(file)

    def record_result(self, monitor: Monitor, uses_best_measurement: bool) -> None:
        """Sets the trial's state, and its metric or the reason for its failure, from the ended process."""
        self.wait()
        reports = [float(entry[monitor.tag]) for entry in _json_lines(self._metric_file.read_bytes())]
        if self._process.returncode == 0 and reports and all(map(math.isfinite, reports)):
            self.trial.state = "SUCCEEDED"
            self.trial.value = (
                max(reports, key=monitor.signed_value) if uses_best_measurement else reports[-1]
            )
            return
        entries = _json_lines(self.log_file.read_bytes())
        errors = [entry["message"] for entry in entries if entry.get("severity") in ("ERROR", "CRITICAL")]
        self.trial.state = "INFEASIBLE"
        self.trial.reason = errors[-1].splitlines()[-1] if errors else f"exit code {self._process.returncode}"


def _json_lines(content: bytes) -> list[dict]:
    """Parses the lines that hold a JSON object, and skips the others."""
    entries = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]
