"""Commits a trained model to --model_dir, and later its results."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctrforge.errors import CtrforgeError, OutputError, cause_of
from ctrforge.io import mirror
from ctrforge.io.paths import is_in_bucket, write_json, writing
from ctrforge.io.staging import Entries, Staging, replacing
from ctrforge.io.transfer import file_names, link_file
from ctrforge.log import log
from ctrforge.metrics.stream import Metrics
from ctrforge.runtime.environment import job_id
from ctrforge.store.model import EVENTS_FILE, METRICS_FILE, MODEL_FORMAT

# The pauses between attempts to upload a trained model.
RETRY_SECONDS = (5, 30, 120)


@dataclass
class ModelWriter:
    """Commits a trained model and its metrics to `folder`, and retries a failed upload to a bucket."""

    folder: Path
    # Names the run, so that a later start of it clears what a killed commit has staged.
    owner: str
    # A temporary folder on a local disk.
    work: Path
    # The files that the last commit left in `folder`.
    committed: Entries = field(default_factory=dict)

    def commit_model(self, source: Path, content: dict[str, Any], metrics: Metrics, event_log: bytes) -> None:
        """Makes the files in `source` the content of the model folder, all at once.

        If that fails, the files are saved in a temporary folder, which the error names.
        """
        pauses = list(RETRY_SECONDS if is_in_bucket(self.folder) else ())
        while True:
            try:
                with self._staging(metrics, event_log) as staging:
                    staging.add(source)
                    self.committed = staging.commit(content)
                return
            except CtrforgeError as error:
                if not pauses:
                    raise OutputError(f"{cause_of(error)} {_save_elsewhere(source, content)}") from error
                log.warning(
                    f"uploading the model failed, and is tried again in {pauses[0]} s: {cause_of(error)}"
                )
            time.sleep(pauses.pop(0))

    def commit_results(
        self, content: dict[str, Any], metrics: Metrics, event_log: bytes, changed: Path | None = None
    ) -> None:
        """Replaces the committed model's manifest, metrics and event log, and any files in `changed`."""
        with self._staging(metrics, event_log) as staging:
            if changed:
                staging.add(changed)
            self.committed = staging.commit(content)

    @contextlib.contextmanager
    def _staging(self, metrics: Metrics, event_log: bytes) -> Iterator[Staging]:
        """Stages a new version of the model's folder, with these metrics and this event log."""
        with replacing(self.folder, MODEL_FORMAT, f"{self.owner}, committing") as staging:
            if self.committed:
                staging.keep(self.committed)
            results = Path(tempfile.mkdtemp(dir=self.work))
            write_json(results / METRICS_FILE, metrics)
            (results / EVENTS_FILE).write_bytes(event_log)
            staging.add(results)
            yield staging

    def keep_unverified(self, source: Path, step: int) -> Path | None:
        """Copies the files of a failed save into a subfolder of the model, and returns that subfolder.

        The files may be sound and ctrforge's check of them wrong, so they are not thrown away.
        """
        target = self.folder / f"unverified-step-{step}"
        names = file_names(source)
        with contextlib.suppress(OutputError), writing(target):
            for name in names:
                mirror.remove(target / name)  # an earlier start of the run may have left one
                link_file(source / name, target / name)
                mirror.publish(target / name)
            return target if names else None
        return None


def _save_elsewhere(source: Path, content: dict[str, Any]) -> str:
    """Saves a model that couldn't be committed under $TMPDIR, and returns a sentence on what to do."""
    if job_id():  # a Vertex AI job's disk is deleted when the job ends
        return "Submit the job again, and it resumes from its last checkpoint, if it has one."
    try:
        folder = Path(tempfile.mkdtemp(prefix="ctrforge-model-"))
        staging = Staging(folder, MODEL_FORMAT, folder)
        staging.add(source)
        staging.seal(content)
    except OSError as error:
        return f"The trained model could not be saved under $TMPDIR either: {error.strerror}."
    return f"The trained model is in {folder} instead."
