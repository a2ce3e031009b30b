"""Evaluates a search's final model, and writes the report and the configs that train its members again."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import yaml

from ctrforge.errors import DataError, as_typed
from ctrforge.io import mirror
from ctrforge.io.output_file import replacing_file
from ctrforge.log import log
from inference.commands.evaluate import EvaluateSettings, run_evaluation
from inference.evaluation.result import EvaluationResult
from inference.report.formatting import format_number, metric_title
from inference.report.markup import Content, el, section, table
from inference.report.page import render_report
from trainer.auto.blending import Blend
from trainer.auto.journal import Journal
from trainer.auto.publishing import open_model, publish
from trainer.auto.search import Search, description
from trainer.auto.settings import AutoSettings
from trainer.auto.trials import Trial

REPORT_FILE = "report.html"
_MAX_IMPORTANCE_ROWS = 20_000
# Each sampled row is scored once for each column, so a time limit allows few.
_IMPORTANCE_ROWS_PER_SECOND = 50
_FLATTERED = (
    "The validation rows chose the features, the settings, the saved steps, the blend and the calibration. "
    "So the figures on this page are flattered: the calibration is 1 by construction, and the gain over the "
    "baseline may be lower on new rows. The intervals don't allow for that. For fair figures, evaluate the "
    "model on rows that the search has not seen."
)


def write_results(
    settings: AutoSettings, journal: Journal, search: Search, blend: Blend, folder: str, baseline: Trial
) -> dict[str, Any]:
    """Saves the model in `folder` as the search's result, with its report. Returns the main figures."""
    result = _evaluated(settings, folder, baseline)
    figures = result.overall.metrics
    own = {
        name: value for name, value in figures.items() if "baseline" not in name and "difference" not in name
    }
    publish(folder, settings.model_location, own)
    _write_configs(journal, search, blend)
    result = replace(
        result,
        model=open_model(settings.model_location),
        baseline="Logistic regression on the same features",
        source="The validation rows",
    )
    page = render_report(result, [_candidates_section(search, blend, result.main_metric)])
    with replacing_file(journal.folder / REPORT_FILE) as stream:
        stream.write(page.encode(errors="replace"))
    log.info("the validation rows chose this model, so its figures on them are a little flattered")
    shown = ("rows", result.main_metric, f"baseline_{result.main_metric}", "logloss")
    return {
        "model": " + ".join(trial.candidate.model for trial in blend.members),
        **{
            name: value
            for name, value in figures.items()
            if name in shown or name.startswith(f"{result.main_metric}_difference")
        },
        "candidates": len(search.trials),
        "report": as_typed(journal.folder / REPORT_FILE),
    }


def _evaluated(settings: AutoSettings, folder: str, baseline: Trial) -> EvaluationResult:
    """Compares the model with the baseline on the validation rows, and ranks the columns if it can."""
    data = baseline.candidate.features.valid_data
    values = {**settings.for_engine(), "model_dir": folder, "data": data, "baseline": baseline.folder}
    rows = min(
        (settings.time_limit or _MAX_IMPORTANCE_ROWS) * _IMPORTANCE_ROWS_PER_SECOND, _MAX_IMPORTANCE_ROWS
    )
    importance = {"importance": True, "importance_rows": max(int(rows), 1000), "seed": settings.seed}
    try:
        return run_evaluation(EvaluateSettings.from_values({**values, **importance}), with_curves=True)
    except DataError as error:  # the sample for importance may lack a rare label
        log.warning(f"the report does not rank the columns: {error.cause}")
        return run_evaluation(EvaluateSettings.from_values(values), with_curves=True)


def _candidates_section(search: Search, blend: Blend, metric: str) -> Element:
    weights = {trial.folder: weight for trial, weight in zip(blend.members, blend.weights, strict=True)}
    rows: list[list[Content]] = []
    for trial in sorted(search.trials, key=lambda trial: -trial.quality):
        figures = [
            format_number(trial.metrics[name]) if trial.metrics else None
            for name in (metric, "epochs", "seconds")
        ]
        weight = el("strong", f"{weights[trial.folder]:.2f}") if trial.folder in weights else None
        rows.append([trial.candidate.model, weight, *figures, trial.outcome, description(trial.candidate)])
    headings = [
        "Candidate",
        "Weight in the model",
        metric_title(metric),
        "Epochs",
        "Seconds",
        "Outcome",
        "Settings",
    ]
    return section("Candidates", _FLATTERED, table(headings, rows))


def _write_configs(journal: Journal, search: Search, blend: Blend) -> None:
    """Writes `preprocess.yaml`, `train.yaml` for the first member, and `train-N.yaml` for each other."""
    recipe = blend.members[0].candidate.features.recipe
    _write_config(journal.folder / "preprocess.yaml", "preprocess", "--output DIR", recipe)
    runner = search.runner
    for stale in journal.folder.glob("train-[2-9].yaml"):
        mirror.remove(stale)
    for number, trial in enumerate(blend.members, start=1):
        name = "train.yaml" if number == 1 else f"train-{number}.yaml"
        content = {
            **trial.candidate.train_settings(runner.seed, runner.task),
            "engine": runner.engine["engine"],
        }
        _write_config(journal.folder / name, "train", "-t DIR/train -v DIR/valid --model_dir MODEL", content)


def _write_config(file: Path, command: str, other_flags: str, settings: dict[str, Any]) -> None:
    """Writes settings as YAML. Any that a file can't hold, such as a DataFrame, is named as a flag to add."""
    content = {}
    for name, value in settings.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
        if not all(isinstance(item, str | int | float | dict) for item in items):
            other_flags += f" --{name} PATH"
        elif items:
            content[name] = items if isinstance(value, list | tuple) else items[0]
    text = yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
    with replacing_file(file) as stream:
        stream.write(f"# ctrforge {command} --config {file.name} {other_flags}\n{text}".encode())
