"""A study's trials, wherever they ran, and the result that they add up to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.metrics.monitor import Monitor
from preprocess.execution.summary import aligned
from vertex.tuning.space import Point, as_flags


@dataclass
class Trial:
    """One training run of a study: its parameter values, its state and its result.

    `study.json` stores the fields under these names.
    """

    id: str
    parameters: Point
    # The states have Vertex AI's names. A failed trial is INFEASIBLE.
    state: str = "ACTIVE"
    # The value that the trial reached on the study's metric.
    value: float | None = None
    # Why the trial failed, if it did.
    reason: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "INFEASIBLE")

    def line(self, monitor: Monitor) -> str:
        """Describes the trial in one line for the log."""
        outcome = self.state.lower() if self.value is None else f"{monitor} {self.value:.4f}"
        reason = f": {self.reason}" if self.reason else ""
        return f"trial {self.id} ({' '.join(as_flags(_rounded(self.parameters)))})  {outcome}{reason}"


def best_of(trials: Sequence[Trial], monitor: Monitor) -> Trial | None:
    """The trial with the best value of the metric, or None if no trial has a value."""
    measured = [trial for trial in trials if trial.value is not None]
    return max(measured, key=lambda trial: monitor.signed_value(trial.value or 0), default=None)


def study_result(
    trials: Sequence[Trial], monitor: Monitor, output: str, best: Trial | None = None
) -> dict[str, Any]:
    """A study's result: every trial, and the best trial's parameters, metric and `model_dir`.

    Each value is listed under the metric's name. `best` is by default the trial with the best value.
    """
    listed = [
        {
            "id": t.id,
            "parameters": _with_ints(t.parameters),
            "state": t.state,
            monitor.metric: t.value,
            "reason": t.reason,
        }
        for t in trials
    ]
    result: dict[str, Any] = {"metric": monitor.metric, "trials": listed}
    if best := best or best_of(trials, monitor):
        result |= {
            "best_trial": best.id,
            "parameters": _with_ints(best.parameters),
            monitor.metric: best.value,
        }
        result["model_dir"] = f"{output.rstrip('/')}/{best.id}/model"
    return result


def table(result: Mapping[str, Any]) -> str:
    """Formats the trials of a `study_result` as a text table, best first."""
    trials = result["trials"]
    monitor = Monitor(result["metric"])
    names = list(dict.fromkeys(name for trial in trials for name in trial["parameters"]))
    rows = [["trial", "state", str(monitor), *names]]
    for trial in sorted(
        trials, key=lambda t: (t[monitor.metric] is None, -monitor.signed_value(t[monitor.metric] or 0))
    ):
        value = trial[monitor.metric]
        point = _rounded(trial["parameters"])
        shown = "" if value is None else f"{value:.4f}"
        rows.append(
            [trial["id"], trial["state"].lower(), shown, *(str(point.get(name, "")) for name in names)]
        )
    return aligned(rows)


def _with_ints(point: Point) -> Point:
    """Turns a point's whole floats into ints, because Vertex AI gives every number as a float."""
    return {n: int(x) if isinstance(x, float) and x.is_integer() else x for n, x in point.items()}


def _rounded(point: Point) -> Point:
    """Rounds a point's fractions to four significant digits, for display."""
    return {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in _with_ints(point).items()}
