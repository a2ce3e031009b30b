"""`ctrforge evaluate`: exact metrics of a saved model, from its folder alone."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ctrforge.cli import Command
from ctrforge.engines import EngineSettings, choose_engine
from ctrforge.errors import DataError, SettingsError, WorkflowMismatchError, listing
from ctrforge.log import log
from ctrforge.metrics.spool import Spool
from ctrforge.metrics.stream import Metrics
from ctrforge.settings import setting, takes
from ctrforge.store.bare_model import BareModel
from ctrforge.store.key_layout import share_of_keys_found
from inference.evaluation.findings import Check, Findings
from inference.evaluation.measuring import Measured, ScoredRows
from inference.evaluation.segments import Grouping, Ranges, Values
from inference.outputs import output_path, writing_output
from inference.report.page import page
from inference.scoring.feeds import DatasetFeed, Feed
from inference.scoring.opening import check_slot_sizes, open_feed
from inference.settings import ScoringSettings
from preprocess.memory import release_memory

FAILED_GATE = 3


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ScoringSettings):
    _NAME_LISTS = ("names", "slice_by")

    group_by: str | None = setting(None, help="a column, such as the user, to measure AUC within")
    slice_by: Sequence[Any] = setting((), help="columns whose segments each get the metrics")
    baseline: str | None = setting(None, help="another model's folder, to compare with on the same rows")
    min_auc: float | None = setting(None, help="exit with code 3 if AUC is lower", minimum=0)
    max_auc_drop: float | None = setting(None, help="exit with code 3 if AUC is further below the baseline's")
    report: str | None = setting(None, help="an HTML file to write")
    compare_engines: bool = setting(False, help="score on both engines, and report the largest difference")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("min_auc", "max_auc_drop"):
            if abs(value := getattr(self, name) or 0) > 1:
                raise SettingsError(f"--{name} is in AUC's units, from 0 to 1, and {value:g} is not.")
        if self.max_auc_drop is not None and self.baseline is None:
            raise SettingsError("--max_auc_drop needs a model to compare with. Add --baseline.")
        if self.compare_engines and self.engine != "auto":
            raise SettingsError("--compare_engines uses both engines. Leave --engine out.")


@takes(EvaluateSettings)
def evaluate(**settings: Any) -> Metrics:
    """Takes the settings of `ctrforge evaluate`; `data` may also be a DataFrame of raw rows.

    Scores every row once, and returns `rows` and the metrics. A gate doesn't raise, but sets `passed`.
    """
    return _findings(EvaluateSettings.from_values(settings)).flat()


def _findings(settings: EvaluateSettings) -> Findings:
    report = None if settings.report is None else output_path("--report", settings.report, [".html", ".htm"])
    feed = open_feed(settings.model_dir, settings, labelled=True)
    _check_task(settings, feed)
    baseline = None if settings.baseline is None else _open_baseline(settings.baseline, settings, feed)
    check_slot_sizes(settings, [own.model for own in (feed, baseline) if own])
    with contextlib.ExitStack() as stack:
        stream = report and stack.enter_context(writing_output("--report", report, feed.files))
        findings = _Evaluation(settings, feed, stack).run(baseline)
        if stream:
            stream.write(page(findings).encode(errors="replace"))
    for check in findings.checks:
        if not check.passed:
            log.warning(f"the gate is not passed: {check.text}")
    return findings


def _check_task(settings: EvaluateSettings, feed: Feed) -> None:
    for name in ("group_by", "min_auc", "max_auc_drop") if feed.model.schema.task == "regression" else ():
        if getattr(settings, name) is not None:
            raise SettingsError(
                f"--{name} is about AUC, and {feed.model.root} predicts a quantity. Leave it out."
            )


def _open_baseline(model_dir: str, settings: EvaluateSettings, feed: Feed) -> Feed:
    try:
        baseline = open_feed(model_dir, settings, labelled=True)
    except WorkflowMismatchError as error:
        remedy = "Give the raw files, which each model puts through its own workflow."
        raise DataError(f"--baseline: {error.cause}", remedy) from None
    except DataError as error:
        raise DataError(f"--baseline: {error.cause}", error.remedy) from None
    ours, theirs = feed.model.schema, baseline.model.schema
    if ours.task != theirs.task or not set(ours.labels) <= set(theirs.labels):
        raise SettingsError(
            f"--baseline: {baseline.model.root} predicts {listing(theirs.labels)} ({theirs.task}), but "
            f"{feed.model.root} predicts {listing(ours.labels)} ({ours.task}). Compare models of one task."
        )
    return baseline


class _Evaluation:
    """Scores the rows into spools, one model after the other, and then measures them."""

    def __init__(self, settings: EvaluateSettings, feed: Feed, stack: contextlib.ExitStack) -> None:
        self._settings, self._feed, self._stack = settings, feed, stack
        self._schema = feed.model.schema

    def run(self, baseline: Feed | None) -> Findings:
        settings, feed = self._settings, self._feed
        slices = [self._slicing(column) for column in dict.fromkeys(settings.slice_by)]
        groups = None if settings.group_by is None else Values(settings.group_by, feed)

        engine: EngineSettings = settings
        if settings.compare_engines:
            unset: dict[str, Any] = {"device": "auto", "kernels": "auto", "threads": None}
            engine = replace(settings, engine="hugectr", compare_engines=False, **unset)
        labels, scores = self._score(feed, engine, slices, groups)
        unseen, facts = feed.unseen, self._facts(scores)
        unseen.warn(feed.name)
        others = [self._score_baseline(baseline, engine, labels)] if baseline else []

        rows = ScoredRows(self._schema, feed.name, labels, [scores, *others])
        if groups:
            groups.release()  # before anything else takes memory
        overall = rows.overall(with_curves=settings.report is not None)
        if groups:
            rows.add_group_auc(overall, groups)
        return Findings(
            feed.model,
            baseline.model if baseline else None,
            feed.name,
            overall,
            {grouping.column: rows.by_segment(grouping) for grouping in slices},
            settings.group_by,
            unseen,
            facts,
            _checks(settings, overall),
        )

    def _slicing(self, column: str) -> Grouping:
        feed = self._feed
        if column not in (feed.fitted.schema if feed.fitted else self._schema).dense:
            return Values(column, feed)
        return Ranges(
            column, feed, self._settings.decimal or (feed.fitted.workflow.decimal if feed.fitted else "auto")
        )

    def _score(
        self,
        feed: Feed,
        engine: EngineSettings,
        slices: Sequence[Grouping] = (),
        groups: Values | None = None,
    ) -> tuple[Spool, Spool]:
        """The labels and scores, for the labels of the model that is evaluated."""
        chosen = [feed.model.schema.labels.index(label) for label in self._schema.labels]
        labels, scores = (
            self._stack.enter_context(contextlib.closing(Spool(np.float32, len(chosen)))) for _ in range(2)
        )
        groupings = [*slices, *([groups] if groups else [])]
        for grouping in groupings:
            self._stack.callback(grouping.spool.close)
        columns = list(dict.fromkeys(grouping.column for grouping in groupings))
        with choose_engine(engine, "score") as running:
            for piece in feed.scored(running.load(feed.model), self._settings.batch_size, columns):
                labels.add(piece.labels[:, chosen])
                scores.add(piece.scores[:, chosen])
                # A ranked list is in the segment of its held-out item.
                deciding = piece.labels[:, 0] > 0.5 if self._schema.task == "ranking" else None
                for grouping in groupings:
                    values = piece.columns[grouping.column].combine_chunks()
                    grouping.add(values, None if grouping is groups else deciding)
        release_memory()
        return labels, scores

    def _score_baseline(self, baseline: Feed, engine: EngineSettings, labels: Spool) -> Spool:
        own_labels, scores = self._score(baseline, engine)
        is_alike = self._feed.model.provenance.fingerprint == baseline.model.provenance.fingerprint
        if (self._feed.skipped or baseline.skipped) and not is_alike:
            raise DataError(
                f"--baseline: the models' workflows differ, and may skip different rows of {baseline.name}. "
                "Correct or drop the bad rows."
            )
        if len(labels) != len(own_labels) or not all(map(np.array_equal, labels, own_labels)):
            raise DataError(
                f"--baseline: the two models read different labels from {baseline.name}. "
                "Compare models that were preprocessed with the same --positive."
            )
        return scores

    def _facts(self, scores: Spool) -> Metrics:
        settings, feed, model = self._settings, self._feed, self._feed.model
        facts: Metrics = {"skipped_rows": feed.skipped} if settings.on_bad_rows == "skip" else {}
        if settings.compare_engines:
            embedded = EngineSettings(
                engine="embedded", device=settings.device, kernels=settings.kernels, threads=settings.threads
            )
            pairs = zip(scores, self._score(feed, embedded)[1], strict=True)
            facts["max_score_difference"] = max(float(np.abs(theirs - ours).max()) for theirs, ours in pairs)
        if isinstance(model, BareModel) and isinstance(feed, DatasetFeed):
            facts["keys_found"] = share_of_keys_found(model.weights(), feed.data, model.schema)
            facts["slot_offsets"] = model.gpu_counts is None
        return facts


def _checks(settings: EvaluateSettings, overall: Measured) -> list[Check]:
    """Each label must pass, as a mean would hide one that fails."""
    checks = []
    for label, found in overall.by_label.items():
        subject = "AUC" if len(overall.by_label) == 1 else f"the AUC of {label}"
        if (least := settings.min_auc) is not None:
            auc = found.metrics["auc"]
            checks.append(Check(auc >= least, f"{subject} is {auc:.6g}, and --min_auc is {least:g}."))
        if (most := settings.max_auc_drop) is not None:
            lead = found.metrics["auc_difference"]
            place = f"{abs(lead):.6g} {'below' if lead < 0 else 'above'} the baseline's"
            checks.append(Check(-lead <= most, f"{subject} is {place}, and --max_auc_drop is {most:g}."))
    return checks


class _Result(dict[str, Any]):
    """What `evaluate` returns, and its form for a terminal."""

    def __init__(self, **settings: Any) -> None:
        findings = _findings(EvaluateSettings.from_values(settings))
        super().__init__(findings.flat())
        self.text = findings.text()


class _EvaluateCommand(Command):
    def render(self, result: Mapping[str, Any]) -> str:
        assert isinstance(result, _Result)
        return result.text

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return 0 if result.get("passed", True) else FAILED_GATE


command = _EvaluateCommand(
    "evaluate",
    "Measure a saved model, compare it with another, and write a report.",
    EvaluateSettings,
    _Result,
)
