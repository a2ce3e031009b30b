"""A study's trials, wherever they ran, and the result that they add up to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctrforge.metrics.monitor import Monitor
from preprocess.execution.summary import aligned
from vertex.tuning.space import Point, as_flags


@dataclass
class Trial:
    id: str
    parameters: Point
    # As Vertex AI names them. A failed trial is INFEASIBLE.
    state: str = "ACTIVE"
    # Of the study's metric.
    value: float | None = None
    reason: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "INFEASIBLE")

    def line(self, goal: Monitor) -> str:
        outcome = self.state.lower() if self.value is None else f"{goal} {self.value:.4f}"
        reason = f": {self.reason}" if self.reason else ""
        return f"trial {self.id} ({' '.join(as_flags(_rounded(self.parameters)))})  {outcome}{reason}"


def best_of(trials: Sequence[Trial], goal: Monitor) -> Trial | None:
    measured = [trial for trial in trials if trial.value is not None]
    return max(measured, key=lambda trial: goal.signed_value(trial.value or 0), default=None)


def study_result(
    trials: Sequence[Trial], goal: Monitor, output: str, best: Trial | None = None
) -> dict[str, Any]:
    """Values go by their metric's name. `best` is by default the trial with the best value."""
    listed = [
        {
            "id": t.id,
            "parameters": _typed(t.parameters),
            "state": t.state,
            goal.metric: t.value,
            "reason": t.reason,
        }
        for t in trials
    ]
    result: dict[str, Any] = {"metric": goal.metric, "trials": listed}
    if best := best or best_of(trials, goal):
        result |= {"best_trial": best.id, "parameters": _typed(best.parameters), goal.metric: best.value}
        result["model_dir"] = f"{output.rstrip('/')}/{best.id}/model"
    return result


def table(result: Mapping[str, Any]) -> str:
    """Of the trials in a `study_result`, best first."""
    trials, goal = result["trials"], Monitor(result["metric"])
    names = list(dict.fromkeys(name for trial in trials for name in trial["parameters"]))
    rows = [["trial", "state", str(goal), *names]]
    for trial in sorted(
        trials, key=lambda t: (t[goal.metric] is None, -goal.signed_value(t[goal.metric] or 0))
    ):
        value, point = trial[goal.metric], _rounded(trial["parameters"])
        shown = "" if value is None else f"{value:.4f}"
        rows.append(
            [trial["id"], trial["state"].lower(), shown, *(str(point.get(name, "")) for name in names)]
        )
    return aligned(rows)


def _typed(point: Point) -> Point:
    """The service gives every number as a float."""
    return {n: int(x) if isinstance(x, float) and x.is_integer() else x for n, x in point.items()}


def _rounded(point: Point) -> Point:
    return {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in _typed(point).items()}
