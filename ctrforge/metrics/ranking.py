"""Metrics for ranking: hit rate and NDCG.

The rows form lists. A row with label 1 is a held-out item, and the rows up to the next such row are its
negatives. The item's rank is the count of its negatives that score at least as high, so 0 is the best.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics import binary
from ctrforge.metrics.assessment import Assessment, ReadScores, with_intervals
from ctrforge.metrics.moments import Moments
from ctrforge.metrics.stream import Metrics, Scored

# The hit rate curve goes at least this far down the lists.
_CURVE_LENGTH = 50


def list_metrics(ranks: np.ndarray, topk: int) -> dict[str, np.ndarray]:
    """Each ranking metric's value for lists whose held-out items have these ranks."""
    is_hit = ranks < topk
    return {f"hr@{topk}": is_hit, f"ndcg@{topk}": is_hit / np.log2(ranks + 2)}


class RankingAccumulator:
    """Counts how many held-out items one model puts at each rank, batch by batch."""

    def __init__(self) -> None:
        self._rank_counts: Counter[int] = Counter()
        # The last list may go on in the next batch. A rank of -1 means that no list has begun.
        self._last_score = np.float32("nan")
        self._last_rank = -1

    @property
    def lists(self) -> int:
        """The count of complete lists."""
        return self._rank_counts.total()

    def add(self, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Adds a batch of rows, and returns the ranks of the lists that it completes."""
        is_item = labels > 0.5
        list_of_row = is_item.cumsum()
        item_scores = np.r_[self._last_score, scores[is_item]]
        outranks_item = ~is_item & (scores >= item_scores[list_of_row])
        ranks = np.bincount(list_of_row[outranks_item], minlength=len(item_scores))
        ranks[0] += self._last_rank
        self._last_score = item_scores[-1]
        self._last_rank = int(ranks[-1])
        return self._count(ranks[:-1])

    def complete_last_list(self) -> np.ndarray:
        """Counts the last list, once no more rows will come. Returns its rank, as `add` would."""
        return self._count(np.array([self._last_rank]))

    def _count(self, ranks: np.ndarray) -> np.ndarray:
        ranks = ranks[ranks >= 0]
        self._rank_counts.update(ranks.tolist())
        return ranks

    def metrics(self, topk: int) -> dict[str, float]:
        """The mean of each of `list_metrics` over the complete lists, of which there must be one."""
        ranks, counts = np.array(sorted(self._rank_counts.items())).T
        per_rank = list_metrics(ranks, topk)
        return {name: float((values * counts).sum()) / self.lists for name, values in per_rank.items()}

    def hit_rate_curve(self, length: int) -> np.ndarray:
        """Each cutoff from 1 to `length`, beside the hit rate at that cutoff."""
        hits = np.cumsum([self._rank_counts[rank] for rank in range(length)])
        return np.c_[np.arange(1, length + 1), hits / self.lists]


def measure(
    stream: Iterable[Scored], label: str, source: str, topk: int, all_rows: int | None = None
) -> Metrics:
    """Computes `hr@K`, `ndcg@K`, the count of lists as `groups`, and the binary metrics, in one pass.

    If the stream ends before `all_rows`, its last list may lack negatives, and is not counted.
    """
    accumulator = RankingAccumulator()

    def counting_ranks() -> Iterator[Scored]:
        for labels, scores in stream:
            accumulator.add(labels[:, 0], scores[:, 0])
            yield labels, scores

    binary_metrics = binary.measure(counting_ranks(), [label], source)
    del binary_metrics["normalised_entropy"]  # the share of positives is only that of the sampled lists
    rows = binary_metrics["rows"]
    if all_rows is None or rows == all_rows:
        accumulator.complete_last_list()
    if not accumulator.lists:
        raise DataError(
            f"{source}: the evaluated rows end within the first user's list.", "Evaluate more batches."
        )
    return {"rows": rows, "groups": accumulator.lists, **accumulator.metrics(topk), **binary_metrics}


def assess(read_scores: ReadScores, with_curves: bool = False, *, topk: int) -> Assessment:
    """Computes every ranking metric, and the binary metrics of the same rows.

    A list's rows are not independent, so the intervals are over lists, and AUC has none.
    """
    binary_accumulators = binary.accumulate_models(read_scores)
    accumulators = [RankingAccumulator() for _ in binary_accumulators]
    moments: dict[str, Moments] = {}
    for ranks in _accumulate_ranks(read_scores, accumulators):
        for name, values in list_metrics(ranks, topk).items():
            moments.setdefault(name, Moments()).add(Moments.of_columns(values))

    metrics: dict[str, float] = {"groups": accumulators[0].lists}
    if accumulators[0].lists:
        by_model = [accumulator.metrics(topk) for accumulator in accumulators]
        for name in by_model[0]:
            means = [model[name] for model in by_model]
            metrics.update(with_intervals(name, means, moments[name].covariance_of_means))
    binary_by_model = [accumulator.metrics() for accumulator in binary_accumulators]
    has_both_classes = "auc" in binary_by_model[0]
    if has_both_classes:
        metrics.update(with_intervals("auc", [model["auc"] for model in binary_by_model], None))
    metrics.update(binary_by_model[0])
    metrics.pop("normalised_entropy", None)

    if not (with_curves and has_both_classes):
        return Assessment(metrics)
    curves = [binary.curves(*accumulator.sorted_scores) for accumulator in binary_accumulators]
    for model_curves, accumulator in zip(curves, accumulators, strict=True):
        model_curves["hit_rate"] = accumulator.hit_rate_curve(max(_CURVE_LENGTH, topk))
    return Assessment(metrics, curves)


def _accumulate_ranks(
    read_scores: ReadScores, accumulators: list[RankingAccumulator]
) -> Iterator[np.ndarray]:
    """Adds all rows to each model's accumulator, and yields the [lists, models] ranks as lists complete."""
    for labels, scores in read_scores():
        ranks = [accumulator.add(labels, scores[:, model]) for model, accumulator in enumerate(accumulators)]
        yield np.stack(ranks, axis=1)
    yield np.stack([accumulator.complete_last_list() for accumulator in accumulators], axis=1)
