"""Everything that is measured for held-out items among their rivals. See ranking.py for the rows' order."""

from collections.abc import Iterator

import numpy as np

from ctrforge.metrics import clicks
from ctrforge.metrics.assessment import Assessment, Moments, Passes, estimates

_PLACES_SHOWN = 50


def _rivals_ahead(passes: Passes) -> Iterator[np.ndarray]:
    """[items, models]. A rival that ties is ahead."""
    # The latest item, whose rivals may go on in the next chunk.
    open_scores = open_ahead = None
    for labels, scores in passes():
        is_item = labels > 0.5
        groups = is_item.cumsum()
        item_scores = np.r_[scores[:1] if open_scores is None else open_scores, scores[is_item]]
        beaten = ~is_item[:, None] & (scores >= item_scores[groups])
        ahead = np.stack([np.bincount(groups[own], minlength=len(item_scores)) for own in beaten.T], axis=1)
        # Rows before the first item belong to none.
        ahead = ahead[1:] if open_ahead is None else np.r_[ahead[:1] + open_ahead, ahead[1:]]
        if len(ahead):
            yield ahead[:-1]
            open_scores, open_ahead = item_scores[-1:], ahead[-1:]
    if open_ahead is not None:
        yield open_ahead


def assess(passes: Passes, with_curves: bool = False, *, topk: int) -> Assessment:
    """An item's rows are not independent, so the intervals are over items, and AUC has none."""
    hits, gains, within = Moments(), Moments(), np.zeros((), int)
    cutoffs = np.arange(1, max(_PLACES_SHOWN, topk) + 1)
    for ahead in _rivals_ahead(passes):
        hits.add(ahead < topk)
        gains.add((ahead < topk) / np.log2(ahead + 2))
        within = within + np.array([np.searchsorted(np.sort(own), cutoffs) for own in ahead.T])
    tallies = clicks.tallies_of(passes)
    found = [tally.metrics() for tally in tallies]
    metrics: dict[str, float] = {"groups": hits.count}
    for name, moments in ((f"hr@{topk}", hits), (f"ndcg@{topk}", gains)) if hits.count else ():
        metrics.update(estimates(name, moments.mean.tolist(), moments.covariance, 1.0))
    if is_mixed := "auc" in found[0]:
        metrics.update(estimates("auc", [each["auc"] for each in found], None))
    metrics.update({name: found[0][name] for name in ("logloss", "accuracy")})
    curves = [
        {**clicks.curves(*tally.ascending), "hit_rate": np.c_[cutoffs, within[model] / hits.count]}
        for model, tally in enumerate(tallies if with_curves and is_mixed else ())
    ]
    return Assessment(metrics, curves)
