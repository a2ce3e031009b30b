"""A study's trials, wherever they ran, and the result that they add up to."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from preprocess.summary import aligned
from vertex.space import Point, as_flags


@dataclass
class Trial:
    id: str
    parameters: Point
    # As Vertex AI names them. A failed trial is INFEASIBLE.
    state: str = "ACTIVE"
    auc: float | None = None
    reason: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("SUCCEEDED", "INFEASIBLE")

    def __str__(self) -> str:
        outcome = self.state.lower() if self.auc is None else f"AUC {self.auc:.4f}"
        reason = f": {self.reason}" if self.reason else ""
        return f"trial {self.id} ({' '.join(as_flags(_rounded(self.parameters)))})  {outcome}{reason}"


def best_of(trials: Sequence[Trial]) -> Trial | None:
    return max((trial for trial in trials if trial.auc is not None), key=lambda t: t.auc or 0, default=None)


def study_result(trials: Sequence[Trial], output: str) -> dict[str, Any]:
    result: dict[str, Any] = {"trials": [{**asdict(t), "parameters": _typed(t.parameters)} for t in trials]}
    if best := best_of(trials):
        model_dir = f"{output.rstrip('/')}/{best.id}/model"
        result.update(
            best_trial=best.id, parameters=_typed(best.parameters), auc=best.auc, model_dir=model_dir
        )
    return result


def table(trials: Sequence[Mapping[str, Any]]) -> str:
    """Of the trials in a `study_result`, best first."""
    names = list(dict.fromkeys(name for trial in trials for name in trial["parameters"]))
    rows = [["trial", "state", "AUC", *names]]
    for trial in sorted(trials, key=lambda trial: -(trial["auc"] or 0)):
        auc, point = "" if trial["auc"] is None else f"{trial['auc']:.4f}", _rounded(trial["parameters"])
        rows.append([trial["id"], trial["state"].lower(), auc, *(str(point.get(name, "")) for name in names)])
    return aligned(rows)


def _typed(point: Point) -> Point:
    """The service gives every number as a float."""
    return {n: int(x) if isinstance(x, float) and x.is_integer() else x for n, x in point.items()}


def _rounded(point: Point) -> Point:
    return {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in _typed(point).items()}
