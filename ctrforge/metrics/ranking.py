"""Hit rate and NDCG. A row with label 1 is a held-out item, and the rows after it are its rivals."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from ctrforge.errors import DataError
from ctrforge.metrics import binary
from ctrforge.metrics.stream import Metrics, Scored


class _Places:
    """How many held-out items have each count of rivals ahead. A rival that ties is ahead."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        # The latest item, whose rivals may go on in the next batch.
        self.open_score, self.open_ahead = np.float32("nan"), -1

    def add(self, is_item: np.ndarray, scores: np.ndarray) -> None:
        groups = is_item.cumsum()
        item_scores = np.r_[self.open_score, scores[is_item]]
        ahead = np.bincount(groups[~is_item & (scores >= item_scores[groups])], minlength=len(item_scores))
        ahead[0] += self.open_ahead
        self.counts.update(ahead[:-1][ahead[:-1] >= 0].tolist())
        self.open_score, self.open_ahead = item_scores[-1], int(ahead[-1])


def measure(
    stream: Iterable[Scored], label: str, source: str, topk: int, all_rows: int | None = None
) -> Metrics:
    """`hr@K`, `ndcg@K` and `groups`, beside the binary metrics of the same rows.

    If the stream ends before `all_rows`, its last item may lack rivals, and does not count.
    """
    places = _Places()

    def watched() -> Iterator[Scored]:
        for labels, scores in stream:
            places.add(labels[:, 0] > 0.5, scores[:, 0])
            yield labels, scores

    metrics = binary.measure(watched(), [label], source)
    if all_rows is None or metrics["rows"] == all_rows:
        places.counts[places.open_ahead] += 1
    if not (groups := places.counts.total()):
        raise DataError(f"{source}: the evaluated rows end within the first user's. Evaluate more batches.")
    hits = {ahead: count for ahead, count in sorted(places.counts.items()) if ahead < topk}
    return {
        "rows": metrics["rows"],
        "groups": groups,
        f"hr@{topk}": sum(hits.values()) / groups,
        f"ndcg@{topk}": float(sum(count / np.log2(ahead + 2) for ahead, count in hits.items())) / groups,
        **metrics,
    }
