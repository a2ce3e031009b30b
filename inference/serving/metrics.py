"""The server's counters, which all workers keep in shared memory, and their text for Prometheus."""

import bisect
import itertools
import mmap
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ctrforge.jit.decorators import serial
from inference.scoring.unseen import Drift
from inference.serving.versions import ServedModel

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_STATUSES = (200, 400, 404, 405, 408, 413, 415, 429, 500, 503)
_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)
_PROBABILITIES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_QUANTITIES = (0.0, *(factor * 10.0**power for power in range(-2, 7) for factor in (1, 3)))
# All labels of a Prometheus histogram should have the same buckets.
_BOUNDS_BY_TASK = {
    "regression": _QUANTITIES,
    "mixed": sorted({round(bound, 6) for bound in (*_PROBABILITIES, *_QUANTITIES)}),
}
_TOTALS = {
    "rows": "Rows that got a score.",
    "bad_rows": "Rows that got a null score.",
    "batches": "Calls of the model, each for one request or for several that were merged.",
    "model_swaps": "New models that have taken over.",
    "worker_restarts": "Workers that have died and been replaced.",
}
# The position of each counter in a process's row. The buckets of latency are followed by its sum.
_POSITIONS = {name: position for position, name in enumerate([*_STATUSES, *_TOTALS])}
_FIRST_BUCKET = len(_POSITIONS)
_WIDTH = _FIRST_BUCKET + len(_SECONDS) + 2


class Counters:
    """A row of counters for each worker and one for the supervisor. Make it before the workers are forked."""

    def __init__(self, workers: int) -> None:
        self._values = memoryview(mmap.mmap(-1, 8 * _WIDTH * (workers + 1))).cast("d")
        self._own = self._values[workers * _WIDTH :]

    def become_worker(self, number: int) -> None:
        self._own = self._values[number * _WIDTH :]

    def add(self, name: str, count: int = 1) -> None:
        self._own[_POSITIONS[name]] += count

    def add_request(self, status: int, seconds: float) -> None:
        own = self._own
        own[_POSITIONS[status]] += 1
        own[_FIRST_BUCKET + bisect.bisect_left(_SECONDS, seconds)] += 1
        own[_WIDTH - 1] += seconds

    def families(self) -> Iterator[Metric]:
        totals = np.array(self._values).reshape(-1, _WIDTH).sum(axis=0).tolist()
        requests = CounterMetricFamily(
            "ctrforge_requests", "Requests for scores, by status.", labels=["status"]
        )
        for status in _STATUSES:
            requests.add_metric([str(status)], totals[_POSITIONS[status]])
        yield requests
        latency = HistogramMetricFamily(
            "ctrforge_request_seconds", "Time from a request's headers to its reply."
        )
        latency.add_metric([], _buckets(_SECONDS, totals[_FIRST_BUCKET:-1]), totals[-1])
        yield latency
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"ctrforge_{name}", meaning, totals[_POSITIONS[name]])


def _buckets(bounds: Sequence[float], counts: Sequence[float]) -> list[tuple[str, float]]:
    return list(zip([*(f"{bound:g}" for bound in bounds), "+Inf"], itertools.accumulate(counts), strict=True))


@serial
def _add_scores(scores: np.ndarray, bounds: np.ndarray, histograms: np.ndarray) -> None:
    """Adds the scores that are numbers to each label's buckets, and to the sum that follows those."""
    for row in range(len(scores)):
        for label in range(scores.shape[1]):
            if not np.isnan(scores[row, label]):
                histograms[label, np.searchsorted(bounds, scores[row, label])] += 1
                histograms[label, -1] += scores[row, label]


class ModelCounters:
    """One model's counts of scores and of unseen values, in files beside the model's private copy.

    The supervisor makes it first, without a `worker`, and so creates the files.
    """

    def __init__(self, served: ServedModel, workers: int, worker: int | None = None) -> None:
        self._served = served
        self._bounds = np.array(_BOUNDS_BY_TASK.get(served.saved.schema.task, _PROBABILITIES))

        def shared(name: str, dtype: type, *shape: int) -> np.ndarray:
            file = Path(served.saved.root, f".{name}.npy")
            mode = "w+" if worker is None else "r+"
            return np.asarray(np.lib.format.open_memmap(file, mode, dtype, (workers, *shape)))

        self._scores = shared("scores", np.float64, len(served.online.labels), len(self._bounds) + 2)
        self._values = shared("values", np.int64, 2, len(served.fitted.schema.slots))
        self._own_scores = self._scores[worker or 0]
        self._drift = Drift(served.saved, served.fitted, self._values[worker or 0])
        self.add(np.empty((0, len(served.online.labels)), np.float32), np.zeros_like(self._values[0]))

    def add(self, scores: np.ndarray, value_counts: np.ndarray) -> None:
        _add_scores(scores, self._bounds, self._own_scores)
        self._drift.add(value_counts, len(scores))

    def families(self) -> Iterator[Metric]:
        served = self._served
        info = GaugeMetricFamily("ctrforge_model_info", "The model in service.", labels=["name", "version"])
        info.add_metric([served.saved.files.name, served.version], 1)
        yield info
        scores = HistogramMetricFamily("ctrforge_score", "This model's scores.", labels=["label"])
        for label, totals in zip(served.online.labels, self._scores.sum(axis=0).tolist(), strict=True):
            scores.add_metric([label], _buckets(self._bounds.tolist(), totals[:-1]), totals[-1])
        yield scores
        unseen = self._drift.unseen(self._values.sum(axis=0))
        by_column = [
            (CounterMetricFamily, "values", "Present values that this model has scored.", unseen.counts[0]),
            (
                CounterMetricFamily,
                "unseen_values",
                "Scored values that its vocabulary lacks.",
                unseen.counts[1],
            ),
            (GaugeMetricFamily, "unseen_share", "Unseen over present values, for this model.", unseen.shares),
            (
                GaugeMetricFamily,
                "unseen_share_in_validation",
                "That share in validation.",
                unseen.in_validation,
            ),
        ]
        for kind, name, meaning, values in by_column:
            family = kind(f"ctrforge_{name}", meaning, labels=["column"])
            for column in unseen.columns:
                if column in values:
                    family.add_metric([column], values[column])
            yield family


def render(counters: Counters, model: ModelCounters | None) -> bytes:
    """All workers' counters together, in Prometheus's text format."""

    class Collector:
        def collect(self) -> list[Metric]:
            return [*counters.families(), *(model.families() if model else ())]

    return generate_latest(Collector())
