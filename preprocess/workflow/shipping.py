"""Copies a fitted workflow for an export, without the raw values that scoring doesn't need."""

from dataclasses import replace
from pathlib import Path

from ctrforge.io.folder import StoredFolder
from ctrforge.io.scratch import local_scratch
from ctrforge.io.staging import replacing
from preprocess.vocabulary.history import PENDING
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.storage import read_workflow, write_workflow


def copy_for_scoring(folder: StoredFolder, target: Path) -> None:
    """Copies a workflow without its pending values, which are rare enough to identify people."""
    if not any(PENDING in files for files in folder.manifest.get("history", {}).values()):
        folder.copy_to(target)
        return
    fitted = read_workflow(folder)
    statistics = dict(fitted.statistics)
    for key, statistic in fitted.statistics.items():
        if isinstance(statistic, Vocabulary):
            history = {kind: locate for kind, locate in statistic.history.items() if kind != PENDING}
            statistics[key] = Vocabulary(statistic.parts, history)
    with local_scratch() as scratch:
        root = scratch / "workflow"  # a commit locks its folder, and `scratch` is already locked
        with replacing(root, folder.format) as staging:
            staging.commit(write_workflow(staging, replace(fitted, statistics=statistics)))
        StoredFolder.open(root, folder.format).copy_to(target)
