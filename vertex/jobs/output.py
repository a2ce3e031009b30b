"""Keeps two jobs from writing to one output folder.

A bucket has no locks, so the folder records the last job that was sent to it.
"""

import contextlib
import os
import re
import uuid
from pathlib import Path
from typing import Any

from ctrforge.errors import CtrforgeError, JobError, OutputError, SettingsError
from ctrforge.io import mirror
from ctrforge.io.output_file import replacing_file
from ctrforge.io.paths import local_path, read_text
from ctrforge.io.staging import check_writable
from ctrforge.log import log
from trainer.doctor.job import RESULT_FILE, check_report_is_ours
from vertex.jobs.requests import JobRequest
from vertex.jobs.results import TERMINAL_STATES, state_of
from vertex.jobs.service import Service
from vertex.jobs.settings import JOB_COLLECTION, JOB_NAME

# Holds the job's name. Until that is known, it holds the job's collection and unique label instead.
_LAST_JOB_FILE = "vertex_job.txt"
_LABEL_KEY = "ctrforge_submission"


def check_output(request: JobRequest, endpoint: str | None) -> None:
    """Refuses a folder that can't be written, that holds another study, or that a job may still write to."""
    output = local_path(request.staged.output)
    check_writable(output)
    if "studySpec" in request.body and any(name.isdecimal() for name in os.listdir(output)):
        raise OutputError(f"{output} holds another study's trials. Choose a new --output.")
    if RESULT_FILE in request.stale_files:
        check_report_is_ours(output)
    last = _last_job(output, endpoint)
    if last and state_of(last) not in TERMINAL_STATES:
        doing = "paused, and may resume" if state_of(last) == "PAUSED" else "still working"
        raise OutputError(
            f"{last['name']} is {doing} in {output}. Follow it with `ctrforge vertex status --wait`, "
            "cancel it, or choose another --output."
        )


def create_and_record(request: JobRequest, service: Service) -> dict[str, Any]:
    """Creates the job on Vertex AI, and records it in its output folder.

    The job first gets a unique label, by which it can be found even if the service's answer is lost.
    """
    output = local_path(request.staged.output)
    token = uuid.uuid4().hex
    label = f"{_LABEL_KEY}={token}"
    earlier = _read_record(output)
    for name in request.stale_files:
        mirror.remove(output / name)
    _write_record(output, f"{request.parent}/{request.collection} {label}")
    body = {**request.body, "labels": {**request.body.get("labels", {}), _LABEL_KEY: token}}
    job = None
    try:
        job = service.create(request.parent, request.collection, body)
    except SettingsError:  # there is no new job
        _write_record(output, earlier)
        raise
    except JobError:  # the service may have accepted the job all the same
        with contextlib.suppress(CtrforgeError):
            job = service.find(request.parent, request.collection, label)
        if job is None:
            raise
    log.info(f"submitted {job['name']}")
    _write_record(output, job["name"])
    return job


def _write_record(output: Path, text: str) -> None:
    with replacing_file(output / _LAST_JOB_FILE) as stream:
        stream.write(text.encode())


def _read_record(output: Path) -> str:
    file = output / _LAST_JOB_FILE
    return read_text(file, OutputError).strip() if file.exists() else ""


def _last_job(output: Path, endpoint: str | None) -> dict[str, Any] | None:
    """Fetches the job that an output folder records, or returns None if there is none to be seen."""
    text = _read_record(output)
    if text and not text.startswith("projects/"):
        raise OutputError(
            f"{output / _LAST_JOB_FILE} names no job, and would be lost. Choose another --output."
        )
    with contextlib.suppress(SettingsError):  # it has been deleted, or is not the user's to see
        if match := re.fullmatch(JOB_NAME, text):
            return Service(match[1], endpoint).get(text)
        if match := re.fullmatch(rf"({JOB_COLLECTION}) ({_LABEL_KEY}=\w+)", text):
            path, region, collection, label = match.groups()
            return Service(region, endpoint).find(path.rpartition("/")[0], collection, label)
    return None
