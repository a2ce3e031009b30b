"""`ctrforge auto`: prepares features, searches for a model, blends the best, and reports."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrforge.cli import Command
from ctrforge.data.dataset import Dataset
from ctrforge.data.weights import read_weights
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import DivergedError, as_typed
from ctrforge.io.bigquery import reading_once
from ctrforge.io.folder import StoredFolder
from ctrforge.io.locking import exclusive
from ctrforge.io.paths import local_path
from ctrforge.log import log
from ctrforge.settings import takes
from ctrforge.store.model import MODEL_FORMAT
from trainer.auto.blending import Blend, choose_blend
from trainer.auto.features import FeatureSet, encoded_features, plain_features
from trainer.auto.journal import FOLDER, Journal
from trainer.auto.publishing import open_model, publish, save_blend
from trainer.auto.report import write_results
from trainer.auto.search import OutOfTimeError, Search, at_full_size
from trainer.auto.settings import AutoSettings
from trainer.auto.trials import OUT_OF_TIME, Trial, TrialRunner

# The share of --time_limit that is kept for the blend and the report.
_TIME_FOR_ENDING = 0.15
_SCORING_BATCH = 4096
_MAX_ROWS_FOR_BLENDING = 500_000


@takes(AutoSettings)
@reading_once()
def auto(**values: Any) -> dict[str, Any]:
    """Chooses features and a model for raw data, trains that model, and saves it with a report.

    This is `ctrforge auto` in Python. `train` and `valid` may also be DataFrames or Arrow tables. An
    interrupted search resumes when it is called again with the same arguments.

    Returns:
        The saved model's validation metrics beside those of logistic regression, under `evaluate`'s keys,
            with `model`, the number of `candidates`, `is_complete`, `report` and `model_dir`.

    Raises:
        SettingsError: If a setting is wrong, or `model_dir` holds another search that is unfinished.
        DataError: If a raw file or one of its values can't be used.
    """
    started = time.monotonic()
    settings = AutoSettings.from_values(values)
    model_dir = local_path(settings.model_location)
    with exclusive(model_dir / FOLDER, "--model_dir"):
        journal = Journal(settings)
        if journal.steps.get("result", {}).get("is_complete") and journal.steps["saved"] != _files_in(
            model_dir
        ):
            journal.steps.clear()  # the model has since been removed or replaced
        if journal.steps.get("result", {}).get("is_complete"):
            log.info(f"{settings.model_location} already holds this search's model; --restart searches again")
        else:
            deadline = started + (1 - _TIME_FOR_ENDING) * (settings.time_limit or math.inf)
            result = _Job(settings, journal, deadline).run()
            journal.record("saved", _files_in(model_dir))
            journal.record("result", result)
        if journal.steps["result"]["is_complete"]:
            journal.discard_work()
        else:
            log.info("the time limit ended the search; the same command continues it")
    return {**journal.steps["result"], "model_dir": as_typed(settings.model_location)}


def _files_in(model_dir: Path) -> dict[str, Any]:
    """The sizes and checksums of the files of the model in a folder, if it has one."""
    return StoredFolder.open(model_dir, MODEL_FORMAT).manifest.get("files", {})


class _Job:
    """One start of a search, from the raw files to the report."""

    def __init__(self, settings: AutoSettings, journal: Journal, deadline: float) -> None:
        self._settings = settings
        self._journal = journal
        self._deadline = deadline
        self._is_complete = True
        self._plain = plain_features(settings.for_preprocessing(), journal)
        task = Dataset.open(local_path(self._plain.valid_data)).schema().task
        runner = TrialRunner(journal, settings.for_engine(), settings.seed, task)
        self._search = Search(runner, deadline, self._publish)

    def run(self) -> dict[str, Any]:
        search = self._search
        is_sampled = self._plain.rows > self._plain.search_rows
        if is_sampled:  # half of the time is kept for training on all rows
            log.info(f"searching on {self._plain.search_rows:,} of {self._plain.rows:,} training rows")
            search.deadline = (time.monotonic() + self._deadline) / 2
        with self._until_time_is_up():
            self._try_candidates()
        if not search.leader.metrics:
            raise DivergedError(0, "every candidate diverged")
        blend = self._blend(search.trials)
        baseline = self._baseline(blend.members[0].candidate.features, search.trials)
        if is_sampled:
            blend, baseline = self._at_full_size(blend, baseline)
        folder = (
            save_blend(blend, self._journal.work("blend")) if blend.members[1:] else blend.members[0].folder
        )
        self._is_complete &= all(trial.outcome != OUT_OF_TIME for trial in search.trials)
        result = write_results(self._settings, self._journal, search, blend, folder, baseline)
        return {**result, "is_complete": self._is_complete}

    @contextlib.contextmanager
    def _until_time_is_up(self) -> Iterator[None]:
        try:
            yield
        except OutOfTimeError:
            self._is_complete = False

    def _try_candidates(self) -> None:
        search = self._search
        linear = search.baseline(self._plain, is_needed=True)
        best = search.first_network(self._plain)
        if time.monotonic() > search.deadline and "encoded" not in self._journal.steps:
            raise OutOfTimeError

        def scores(data: str, rows: int) -> np.ndarray:
            return self._scores(linear, data, rows)[1]

        if linear.metrics and (encoded := encoded_features(self._plain, scores, self._journal)):
            encoded_linear = search.baseline(encoded)
            if (trial := search.first_network(encoded)).quality > best.quality:
                best, linear = trial, encoded_linear
        best = search.tune(best)
        search.tune(linear)
        list(search.alternatives(best))

    def _at_full_size(self, blend: Blend, baseline: Trial) -> tuple[Blend, Trial]:
        """Trains the members of the sample's blend on all rows, and blends those with the sample's models."""
        search = self._search
        search.deadline = self._deadline
        with self._until_time_is_up():
            for trial in (*blend.members, baseline):
                search.run(at_full_size(trial.candidate))
        full = [trial for trial in search.trials if trial.candidate.is_full_size and trial.metrics]
        kept = [*full, *blend.members]
        return self._blend(kept), self._baseline(baseline.candidate.features, [*full, baseline])

    def _baseline(self, features: FeatureSet, trials: list[Trial]) -> Trial:
        """The best logistic regression that has these features."""
        linear = [t for t in trials if t.candidate.model == "logistic" and t.candidate.features is features]
        return max(linear, key=lambda trial: trial.quality)

    def _blend(self, trials: list[Trial]) -> Blend:
        """The best trial, with the others of the same features that improve on it."""
        leader = max(trials, key=lambda trial: trial.quality)
        features = leader.candidate.features
        others = [trial for trial in trials if trial.metrics and trial.candidate.features is features]
        if self._search.runner.task != "binary" or len(others) < 2:
            return Blend([leader], [1.0], 0.0, math.nan)
        scored = []
        for trial in others:
            labels, scores = self._scores(trial, features.valid_data, _MAX_ROWS_FOR_BLENDING)
            scored.append((trial, scores))
        valid = Dataset.open(local_path(features.valid_data))
        weights = np.ones(len(labels))
        if valid.weight:
            weights = np.fromiter(itertools.chain.from_iterable(read_weights(valid)), float, len(labels))
        return choose_blend(leader, scored, labels, weights)

    def _scores(self, trial: Trial, data: str, max_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The labels of a dataset's first rows, and a trial's scores for them."""
        with choose_engine(EngineSettings(**self._settings.for_engine()), "score") as engine:
            scorer = engine.load(open_model(trial.folder))
            stream = scorer.score(
                Dataset.open(local_path(data)), _SCORING_BATCH, math.ceil(max_rows / _SCORING_BATCH)
            )
            labels, scores = (np.concatenate(part)[:max_rows, 0] for part in zip(*stream, strict=True))
        return labels, scores

    def _publish(self, trial: Trial) -> None:
        """Saves a new leader as the model, unless an earlier start of the search has saved a better one."""
        if trial.quality > self._journal.steps.get("published", {}).get("quality", -math.inf):
            publish(trial.folder, self._settings.model_location)
            self._journal.record("published", {"quality": trial.quality})


command = Command(
    "auto",
    "Choose features and a model for a raw log, and train it.",
    AutoSettings,
    auto,
    example="ctrforge auto --train clicks.csv --label clicked --model_dir model",
    usage="--train PATH... --label COLUMN --model_dir DIR [FLAG...]",
)
