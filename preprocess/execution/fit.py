"""Learns a workflow's statistics. Workers summarise blocks, and the summaries are merged in order."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ctrforge.data.decode import Origin, one_array
from ctrforge.errors import DataError
from preprocess.execution.raw_dataset import RawDataset, error_context
from preprocess.execution.workers import Workers
from preprocess.memory import Budget
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import item_by_item, items_of
from preprocess.vocabulary.counting import ValueCounts
from preprocess.vocabulary.vocabulary import Vocabulary
from preprocess.workflow.fitted import FittedWorkflow, Transformation
from preprocess.workflow.operators import LearningOperator, Statistic

# By column: a position in its chain, and the operator there.
_Learners = Mapping[str, tuple[int, LearningOperator]]


def fit(start: FittedWorkflow, rows: RawDataset, budget: Budget, scratch: Path) -> FittedWorkflow:
    """Learns what `start` lacks, in one pass and one more for each further learning operator in a chain."""
    fitted = replace(start, statistics=dict(start.statistics))
    while True:
        _learn(fitted, _unfitted(fitted), rows, budget, scratch, {})
        if not _unfitted(fitted):
            return replace(
                fitted, lists=frozenset(n for n in fitted.workflow.chains if rows.stats.counters[n, "list"])
            )


def extend(
    old: FittedWorkflow, fingerprint: str, rows: RawDataset, budget: Budget, scratch: Path
) -> FittedWorkflow:
    """Keeps every id and statistic, and gives new values the ids that follow."""
    fitted = replace(old, statistics=old.small_statistics)
    _learn(fitted, _unfitted(fitted), rows, budget, scratch, old.vocabularies)
    return replace(fitted, ancestors=tuple(dict.fromkeys([*old.ancestors, fingerprint])))


def _unfitted(fitted: FittedWorkflow) -> _Learners:
    pending: dict[str, tuple[int, LearningOperator]] = {}
    for name, chain in fitted.workflow.chains.items():
        for position, operator in enumerate(chain):
            if isinstance(operator, LearningOperator) and (name, position) not in fitted.statistics:
                pending.setdefault(name, (position, operator))
    return pending


@dataclass(frozen=True)
class _FitTask:
    so_far: Transformation
    learners: _Learners

    def summarise(self, block: Block, stats: ReadStats) -> tuple[int, dict[str, Any]]:
        summaries = {}
        for name, (position, operator) in self.learners.items():
            with error_context(block.origin, name):
                earlier = partial(self.so_far.through, name=name, stop=position)
                summaries[name] = operator.summarise(
                    items_of(item_by_item(one_array(block.table, name), earlier))
                )
        return len(block.table), summaries


def _learn(
    fitted: FittedWorkflow,
    learners: _Learners,
    rows: RawDataset,
    budget: Budget,
    scratch: Path,
    known: Mapping[str, Vocabulary],
) -> None:
    totals = {
        name: operator.new_accumulator(scratch / f"column{number}.{len(fitted.statistics)}", budget)
        for number, (name, (_, operator)) in enumerate(learners.items())
    }
    counters = [total for total in totals.values() if isinstance(total, ValueCounts)]
    count = 0
    for block_rows, summaries in rows.map(
        _FitTask.summarise,
        _FitTask(Transformation(fitted.workflow, fitted.small_statistics), learners),
        scratch,
    ):
        count += block_rows
        for name, summary in summaries.items():
            totals[name].add(summary)
        while sum(counter.nbytes for counter in counters) > budget.counts and any(
            counter.nbytes for counter in counters
        ):
            max(counters, key=lambda counter: counter.nbytes).spill()
    if not count:
        raise no_rows_error(rows)
    if any(counter.spills for counter in counters):  # merging needs the room
        for counter in (
            counter for counter in counters if counter.nbytes > budget.counts // (8 * len(counters))
        ):
            counter.spill()

    def finish(_: None, name: str) -> Statistic:
        with error_context(Origin(rows.name), name):
            return learners[name][1].finish(totals.pop(name), *([known[name]] if name in known else []))

    is_small = (
        not known
        and not any(c.spills for c in counters)
        and sum(c.nbytes for c in counters) < budget.counts // 4
    )
    # DuckDB's merge takes all the memory, and must stay on the thread that a signal reaches.
    finished = (
        Workers(budget.workers).map(finish, None, learners)
        if is_small
        else (finish(None, n) for n in learners)
    )
    for (name, (position, _)), statistic in zip(learners.items(), finished, strict=True):
        fitted.statistics[name, position] = statistic


def no_rows_error(rows: RawDataset) -> DataError:
    if rows.parser.cut:
        return DataError(
            f"{rows.name}: the split leaves one side without rows. Change --valid_fraction, "
            "or give more rows."
        )
    return DataError(f"every row of {rows.name} was skipped. The first: {''.join(rows.stats.examples[:1])}")
