"""`ctrforge evaluate`: exact metrics of a saved model, from its folder alone."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from ctrforge.cli import Command
from ctrforge.data.weights import warn_if_downsampled
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import DataError, SettingsError, WorkflowMismatchError, as_typed, listing
from ctrforge.io.bigquery import reading_once
from ctrforge.log import log
from ctrforge.metrics.spool import Spool
from ctrforge.metrics.stream import Metrics
from ctrforge.settings import setting, takes
from ctrforge.store.bare_model import BareModel
from ctrforge.store.key_layout import share_of_keys_found
from inference.evaluation.baseline_columns import BaselineColumns
from inference.evaluation.days import DayGrouping
from inference.evaluation.gates import COMPARING_GATES, Gates
from inference.evaluation.importance import DEFAULT_SAMPLE_ROWS, Importance, RowSample, measure_importance
from inference.evaluation.measuring import ScoredRows
from inference.evaluation.result import EvaluationResult
from inference.evaluation.segments import Grouping, RangeGrouping, ValueGrouping
from inference.evaluation.weights import WeightColumn
from inference.outputs import output_path, writing_output
from inference.report.page import render_report
from inference.scoring.feeds import DatasetFeed, Feed
from inference.scoring.opening import check_slot_sizes, open_feed
from inference.settings import ScoringSettings
from preprocess.memory import release_memory

FAILED_GATE_EXIT_CODE = 3
# The settings that need a metric, with that metric and the tasks that it judges. A ranking model's log loss
# and calibration follow from the number of negatives that were sampled.
_METRIC_SETTINGS = {
    **dict.fromkeys(("group_by", "min_auc", "max_auc_drop"), ("AUC", ("binary", "ranking", "mixed"))),
    "max_logloss_rise": ("the log loss of probabilities", ("binary", "mixed")),
    "max_calibration_error": ("calibration", ("binary", "regression", "mixed")),
    **dict.fromkeys(("max_rmse", "max_rmse_rise"), ("RMSE", ("regression", "mixed"))),
}

_breakdown = partial(setting, group="Segments and report")
_comparison = partial(setting, group="Comparison and gates")
_importance = partial(setting, group="Importance of columns")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ScoringSettings):
    """The settings of `ctrforge evaluate`."""

    _NAME_LISTS = ("names", "slice_by", "baseline_column")

    group_by: str | None = _breakdown(
        None, help="also measure AUC within each value of this column, such as the user", metavar="COLUMN"
    )
    slice_by: Sequence[Any] = _breakdown(
        (), help="repeat the metrics for each common value, range or day of these columns", metavar="COLUMN"
    )
    baseline: str | None = _comparison(
        None, help="folder of another saved model, to compare with on the same rows", metavar="DIR"
    )
    baseline_column: Sequence[Any] = _comparison(
        (),
        help="column of --data with another model's scores, to compare with; give one for each label",
        metavar="COLUMN",
    )
    min_auc: float | None = _comparison(
        None, help="exit with code 3 if the model's AUC is below this value", minimum=0, metavar="AUC"
    )
    max_auc_drop: float | None = _comparison(
        None, help="exit with code 3 if the model's AUC is more than this below the baseline's"
    )
    max_logloss_rise: float | None = _comparison(
        None, help="exit with code 3 if the model's log loss is more than this above the baseline's"
    )
    max_calibration_error: float | None = _comparison(
        None,
        help="exit with code 3 if the mean score over the mean label is more than this away from 1",
        minimum=0,
    )
    max_rmse: float | None = _comparison(
        None, help="exit with code 3 if the RMSE of a quantity is above this value", minimum=0
    )
    max_rmse_rise: float | None = _comparison(
        None, help="exit with code 3 if the RMSE of a quantity is more than this above the baseline's"
    )
    report: str | None = _breakdown(
        None, help="write a report with the metrics and their charts to this .html file", metavar="FILE"
    )
    result_file: str | None = _breakdown(
        None, help="also write the result, as --json prints it, to this .json file", metavar="FILE"
    )
    compare_engines: bool = _comparison(
        False, help="score with both HugeCTR and the embedded engine, and report the largest difference"
    )
    importance: bool = _importance(
        False, help="rank the model's columns by how much worse the model gets when each one is shuffled"
    )
    importance_rows: int | None = _importance(
        None,
        help=f"most rows to sample and hold in memory for --importance (default: {DEFAULT_SAMPLE_ROWS})",
        minimum=2,
    )
    seed: int | None = _importance(
        None, help="random seed of the sample and the shuffle of --importance (default: 0)", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, value in {"--min_auc": self.min_auc, "--max_auc_drop": self.max_auc_drop}.items():
            if value is not None and abs(value) > 1:
                raise SettingsError(f"{flag} is in AUC's units, from 0 to 1, and {value:g} is not.")
        if self.baseline is not None and self.baseline_column:
            raise SettingsError("--baseline and --baseline_column each name a baseline.", "Give one of them.")
        for name in COMPARING_GATES:
            if getattr(self, name) is not None and self.baseline is None and not self.baseline_column:
                raise SettingsError(
                    f"--{name} needs a model to compare with.", "Add --baseline or --baseline_column."
                )
        for name in ("importance_rows", "seed"):
            if getattr(self, name) is not None and not self.importance:
                raise SettingsError(f"--{name} applies with --importance only.", "Add --importance.")
        if self.compare_engines and self.engine != "auto":
            raise SettingsError("--compare_engines uses both engines.", "Leave --engine out.")

    @property
    def gates(self) -> Gates:
        return Gates(**{gate.name: getattr(self, gate.name) for gate in fields(Gates)})


@takes(EvaluateSettings)
def evaluate(**settings: Any) -> Metrics:
    """Scores labelled rows with a saved model, and returns its metrics, as `ctrforge evaluate` does.

    The result is a flat dict with keys such as `rows`, `auc` and `auc[country=US]`. `data` may also be a
    DataFrame of raw rows. A failed gate sets `passed` to False, and does not raise. Wrong settings, data or
    model files raise `SettingsError`, `DataError` or `ModelError`.
    """
    return run_evaluation(EvaluateSettings.from_values(settings)).to_dict()


@reading_once()
def run_evaluation(settings: EvaluateSettings, with_curves: bool = False) -> EvaluationResult:
    """Opens the models and the data, evaluates, writes any report, and warns of failed gates.

    `with_curves` computes what a report needs, even if none is to be written.
    """
    report = None if settings.report is None else output_path("--report", settings.report, [".html", ".htm"])
    result_file = settings.result_file and output_path("--result_file", settings.result_file, [".json"])
    feed = open_feed(settings.model_dir, settings, labelled=True)
    refuse_settings_of_other_tasks(vars(settings), feed.model.schema.task, str(feed.model.root))
    if isinstance(feed, DatasetFeed):
        warn_if_downsampled(feed.data)
    baseline = None if settings.baseline is None else _open_baseline(settings.baseline, settings, feed)
    check_slot_sizes(settings, [feed.model, baseline.model] if baseline else [feed.model])
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(writing_output("--report", report, feed.files)) if report else None
        figures = (
            stack.enter_context(writing_output("--result_file", result_file, feed.files))
            if result_file
            else None
        )
        result = _Evaluator(settings, feed, stack).run(baseline, with_curves or report is not None)
        if figures:
            figures.write(json.dumps(result.to_dict(), indent=2).encode())
        if stream:
            stream.write(render_report(result).encode(errors="replace"))
    for gate in result.gates:
        if not gate.passed:
            log.warning(f"the gate is not passed: {gate.text}")
    return result


def refuse_settings_of_other_tasks(given: Mapping[str, Any], task: str, model: str) -> None:
    """Raises if a setting is given whose metric doesn't judge a model of this task."""
    for name, (metric, tasks) in _METRIC_SETTINGS.items():
        if given.get(name) is not None and task not in tasks:
            raise SettingsError(
                f"--{name} is about {metric}, and {model} is a {task} model.", f"Leave --{name} out."
            )


def _open_baseline(model_dir: str, settings: EvaluateSettings, feed: Feed) -> Feed:
    """Opens the baseline model on the same data, and checks that it predicts the same labels."""
    try:
        baseline = open_feed(model_dir, settings, labelled=True)
    except WorkflowMismatchError as error:
        remedy = "Give the raw files, which each model puts through its own workflow."
        raise DataError(f"--baseline: {error.cause}", remedy) from None
    except DataError as error:
        raise DataError(f"--baseline: {error.cause}", error.remedy) from None
    schema, other = feed.model.schema, baseline.model.schema
    if any(name not in other.labels or schema.task_of(name) != other.task_of(name) for name in schema.labels):
        raise SettingsError(
            f"--baseline: {baseline.model.root} predicts {listing(other.labels)} ({other.task}), "
            f"but {feed.model.root} predicts {listing(schema.labels)} ({schema.task}).",
            "Compare models that predict the same labels.",
        )
    return baseline


class _Evaluator:
    """Scores the rows into temporary files, one model after the other, and then computes the metrics.

    The temporary files are closed with `stack`.
    """

    def __init__(self, settings: EvaluateSettings, feed: Feed, stack: contextlib.ExitStack) -> None:
        self._settings = settings
        self._feed = feed
        self._stack = stack
        self._weights = WeightColumn(feed.weight, feed.name) if feed.weight else None
        if self._weights:
            stack.callback(self._weights.spool.close)
        self._schema = feed.model.schema
        self._decimal = settings.decimal or (feed.fitted.workflow.decimal if feed.fitted else "auto")

    def run(self, baseline: Feed | None, with_curves: bool) -> EvaluationResult:
        settings, feed = self._settings, self._feed
        slices = [self._grouping_for(column) for column in dict.fromkeys(feed.whole_names(settings.slice_by))]
        groups = None if settings.group_by is None else ValueGrouping(settings.group_by, feed)
        given_scores = None
        if settings.baseline_column:
            given_scores = BaselineColumns(settings.baseline_column, feed, self._decimal)
            self._stack.callback(given_scores.spool.close)
        sample = None
        if settings.importance:
            max_rows = settings.importance_rows or DEFAULT_SAMPLE_ROWS
            sample = RowSample(self._schema, max_rows, settings.seed or 0)

        engine: EngineSettings = settings
        if settings.compare_engines:
            unset: dict[str, Any] = {"device": "auto", "kernels": "auto", "threads": None}
            engine = replace(settings, engine="hugectr", compare_engines=False, **unset)
        feed.observer = sample.add if sample else None
        labels, scores = self._score(feed, engine, slices, groups, given_scores)
        feed.observer = None
        unseen = feed.unseen  # before --compare_engines reads the feed again
        diagnostics = self._diagnostics(scores)
        unseen.warn(feed.name)
        all_scores = [scores, self._score_baseline(baseline, engine, labels)] if baseline else [scores]
        baseline_name = as_typed(baseline.model.root) if baseline else None
        if given_scores:
            all_scores.append(given_scores.spool)
            baseline_name = f"the scores in {listing(given_scores.columns)}"

        rows = ScoredRows(
            self._schema, feed.name, labels, all_scores, self._weights.checked() if self._weights else None
        )
        if groups:
            groups.release_index()  # before the metrics take memory
        overall = rows.overall(with_curves)
        if groups:
            rows.add_group_auc(overall, groups)
        return EvaluationResult(
            model=feed.model,
            baseline=baseline_name,
            source=feed.name,
            overall=overall,
            segments={grouping.column: rows.by_segment(grouping) for grouping in slices},
            group_column=settings.group_by,
            unseen=unseen,
            diagnostics=diagnostics,
            gates=settings.gates.apply(overall),
            importance=self._importance(sample, engine) if sample else None,
        )

    def _grouping_for(self, column: str) -> Grouping:
        """Groups a --slice_by column by day if it holds times, by range if continuous, or else by value."""
        feed = self._feed
        schema = feed.fitted.schema if feed.fitted else self._schema
        is_continuous = column in schema.dense
        grouping = (
            RangeGrouping(column, feed, self._decimal) if is_continuous else ValueGrouping(column, feed)
        )
        return grouping if feed.is_transformed(column) else DayGrouping(grouping, feed)

    def _importance(self, sample: RowSample, engine: EngineSettings) -> Importance:
        settings, feed = self._settings, self._feed
        with choose_engine(engine, "score") as running:
            scorer = running.load(feed.model)
            weights = sample.values_in(self._weights.spool) if self._weights else None
            return measure_importance(
                feed, scorer, sample.table(), weights, settings.batch_size, settings.seed or 0
            )

    def _score(
        self,
        feed: Feed,
        engine: EngineSettings,
        slices: Sequence[Grouping] = (),
        groups: ValueGrouping | None = None,
        given_scores: BaselineColumns | None = None,
    ) -> tuple[Spool, Spool]:
        """Scores every row of a feed, and fills the groupings on the way. Returns the labels and the scores.

        Only the labels that the evaluated model predicts are kept, as a baseline may predict more.
        """
        positions = [feed.model.schema.labels.index(label) for label in self._schema.labels]
        labels = self._stack.enter_context(contextlib.closing(Spool(np.float32, len(positions))))
        scores = self._stack.enter_context(contextlib.closing(Spool(np.float32, len(positions))))
        groupings = [*slices, groups] if groups else list(slices)
        for grouping in groupings:
            self._stack.callback(grouping.close)
        columns = [grouping.column for grouping in groupings]
        columns = list(dict.fromkeys([*columns, *(given_scores.columns if given_scores else ())]))
        # The first pass reads the weights, which then hold for a baseline too.
        weights = self._weights if self._weights and not self._weights.spool else None
        if weights and weights.column not in columns:
            columns.append(weights.column)
        with choose_engine(engine, "score") as running:
            for chunk in feed.scored(running.load(feed.model), self._settings.batch_size, columns):
                labels.add(chunk.labels[:, positions])
                scores.add(chunk.scores[:, positions])
                if given_scores:
                    given_scores.add(chunk.columns)
                # A ranked list is in the segment of its held-out item.
                is_item = chunk.labels[:, 0] > 0.5 if self._schema.task == "ranking" else None
                for grouping in groupings:
                    values = chunk.columns[grouping.column].combine_chunks()
                    grouping.add(values, None if grouping is groups else is_item)
                if weights:
                    weights.add(chunk.columns)
        release_memory()
        return labels, scores

    def _score_baseline(self, baseline: Feed, engine: EngineSettings, labels: Spool) -> Spool:
        """Returns the baseline's scores, after checking that it read the same rows as the model."""
        baseline_labels, scores = self._score(baseline, engine)
        same_workflow = self._feed.model.provenance.fingerprint == baseline.model.provenance.fingerprint
        if (self._feed.skipped or baseline.skipped) and not same_workflow:
            raise DataError(
                f"--baseline: the models' workflows differ, and may skip different rows of {baseline.name}.",
                "Correct or drop the bad rows.",
            )
        are_equal = partial(np.array_equal, equal_nan=True)
        if len(labels) != len(baseline_labels) or not all(map(are_equal, labels, baseline_labels)):
            raise DataError(
                f"--baseline: the two models read different labels from {baseline.name}.",
                "Compare models that were preprocessed with the same --positive.",
            )
        return scores

    def _diagnostics(self, scores: Spool) -> Metrics:
        """Figures about the scoring itself: skipped rows, the engines' difference, and keys found."""
        settings, feed, model = self._settings, self._feed, self._feed.model
        diagnostics: Metrics = {}
        if settings.on_bad_rows == "skip":
            diagnostics["skipped_rows"] = feed.skipped
        if settings.compare_engines:
            embedded = EngineSettings(
                engine="embedded", device=settings.device, kernels=settings.kernels, threads=settings.threads
            )
            _, embedded_scores = self._score(feed, embedded)
            chunks = zip(scores, embedded_scores, strict=True)
            diagnostics["max_score_difference"] = max(float(np.abs(a - b).max()) for a, b in chunks)
        if isinstance(model, BareModel) and isinstance(feed, DatasetFeed):
            diagnostics["keys_found"] = share_of_keys_found(model.weights(), feed.data, model.schema)
            diagnostics["slot_offsets"] = model.gpu_counts is None
        return diagnostics


class _MetricsWithText(dict[str, Any]):
    """The dict that `evaluate` returns, which also carries the text that the command prints."""

    def __init__(self, result: EvaluationResult) -> None:
        super().__init__(result.to_dict())
        self.text = result.to_text()


def _evaluate_with_text(**settings: Any) -> _MetricsWithText:
    return _MetricsWithText(run_evaluation(EvaluateSettings.from_values(settings)))


class _EvaluateCommand(Command):
    """The `evaluate` command, which prints tables and has an exit code for a failed gate."""

    def render(self, result: Mapping[str, Any]) -> str:
        assert isinstance(result, _MetricsWithText)
        return result.text

    def exit_code(self, result: Mapping[str, Any]) -> int:
        return 0 if result.get("passed", True) else FAILED_GATE_EXIT_CODE


command = _EvaluateCommand(
    "evaluate",
    "Measure a saved model, compare it with another, and write a report.",
    EvaluateSettings,
    _evaluate_with_text,
    example="ctrforge evaluate --model_dir model --data valid.csv --slice_by country --report report.html",
)
