"""Writes and reads what a workflow keeps only for `--extend`. A reader that ignores it transforms alike."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from ctrforge.io.folder import StoredFolder
from ctrforge.io.staging import Staging
from ctrforge.io.transfer import copy_file
from preprocess.vocabulary.growth import Retention
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import Statistic


def store_history(staging: Staging, fitted: FittedWorkflow) -> dict[str, Any]:
    """Copies the vocabularies' histories into the staging folder, and returns entries for `workflow.json`."""
    files: dict[str, dict[str, str]] = {}
    vocabularies = fitted.vocabularies
    for number, name in enumerate(fitted.workflow.chains):
        if name not in vocabularies or fitted.workflow.vocabulary_owner(name) != name:
            continue
        for kind, locate in vocabularies[name].history.items():
            file = f"history/{number}.{kind}.parquet"
            copy_file(locate(), staging.path / file)
            files.setdefault(name, {})[kind] = file
    entries = {
        "history": files,
        "retention": asdict(fitted.retention) if fitted.retention != Retention() else None,
        "lineage": list(fitted.lineage),
    }
    return {name: entry for name, entry in entries.items() if entry}


def with_stored_history(fitted: FittedWorkflow, folder: StoredFolder) -> FittedWorkflow:
    """Adds what `store_history` wrote in `folder` to its workflow. Each file is verified on use."""
    manifest = folder.manifest
    with_history: dict[Statistic, Statistic] = {}
    for (name, _), statistic in fitted.statistics.items():
        if isinstance(statistic, Vocabulary) and (files := manifest.get("history", {}).get(name)):
            history = {kind: partial(folder.verified, file) for kind, file in files.items()}
            with_history[statistic] = Vocabulary(statistic.parts, history)
    # Features that share a vocabulary go on sharing it.
    statistics = {key: with_history.get(statistic, statistic) for key, statistic in fitted.statistics.items()}
    return replace(
        fitted,
        statistics=statistics,
        lineage=tuple(manifest.get("lineage", ())),
        retention=Retention(**manifest.get("retention", {})),
    )
