"""Learns a workflow's statistics. Workers summarise blocks, and the summaries are merged in order."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctrforge.data.decode import Origin, one_array
from ctrforge.log import log
from preprocess.execution.encoding import fit_encoders
from preprocess.execution.raw_dataset import RawDataset, error_context
from preprocess.execution.transformation import Transformation
from preprocess.execution.workers import Workers
from preprocess.memory import Budget
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import item_by_item, items_of
from preprocess.vocabulary.counting import ValueCounts
from preprocess.vocabulary.vocabulary import Vocabulary, counts_table
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.lineage import as_extension, with_evictions_recorded
from preprocess.workflow.operators import Categorify, LearningOperator, Statistic

# For each column, the first operator that has not learned yet, with its position in the chain.
_PendingOperators = Mapping[str, tuple[int, LearningOperator]]
# For some features, values that count as often as an id needs, on top of their counts in the rows.
_ListedValues = Mapping[str, pa.Array]


def fit(
    start: FittedWorkflow, dataset: RawDataset, budget: Budget, scratch: Path, listed: _ListedValues
) -> FittedWorkflow:
    """Learns the statistics that `start` lacks, and returns the fitted workflow.

    Fitting takes one pass over the data, and one more for each further learning operator in a chain.
    """
    fitted = fit_encoders(replace(start, statistics=dict(start.statistics)), dataset, budget, scratch)
    # The first pass is made even with nothing to learn, because it finds the columns that hold lists.
    _fit_pass(fitted, dataset, budget, scratch, listed, known={})
    while _pending_operators(fitted):
        _fit_pass(fitted, dataset, budget, scratch, listed, known={})
    return replace(fitted, lists=list_columns(fitted.workflow, dataset))


def list_columns(workflow: Workflow, dataset: RawDataset) -> frozenset[str]:
    """The workflow's features in which the latest pass over `dataset` found lists."""
    return frozenset(name for name in workflow.chains if dataset.stats.counters[name, "list"])


def with_learned_lengths(fitted: FittedWorkflow, datasets: Mapping[str, RawDataset]) -> FittedWorkflow:
    """Gives each sequence without a length that of its longest training list, so that none is all padding.

    The datasets' parsers get the lengths too.
    """
    counters = datasets["train"].stats.counters
    lengths = {
        name: next(
            (n for n in range(sequence.limit, 0, -1) if counters[name, f"longest {n}"]), sequence.limit
        )
        for name, sequence in fitted.workflow.sequences.items()
        if sequence.max_length is None
    }
    if not lengths:
        return fitted
    for dataset in datasets.values():
        assert dataset.parser.workflow
        dataset.parser = replace(
            dataset.parser, workflow=dataset.parser.workflow.with_sequence_lengths(lengths)
        )
    for name, length in lengths.items():
        log.info(f"{name} keeps its latest {length} items; --sequence_length changes that")
    return replace(fitted, workflow=fitted.workflow.with_sequence_lengths(lengths))


def extend(
    old: FittedWorkflow,
    fingerprint: str,
    dataset: RawDataset,
    budget: Budget,
    scratch: Path,
    listed: _ListedValues,
) -> FittedWorkflow:
    """Adds the new values in `dataset` to a fitted workflow's vocabularies.

    Every statistic stays, and so does every id that isn't evicted. `fingerprint` is that of `old`.
    """
    fitted = as_extension(old, fingerprint)
    _fit_pass(fitted, dataset, budget, scratch, listed, known=old.vocabularies)
    return with_evictions_recorded(fitted)


def _pending_operators(fitted: FittedWorkflow) -> _PendingOperators:
    """Finds in each chain the first learning operator that has no statistic yet."""
    pending: dict[str, tuple[int, LearningOperator]] = {}
    for name, chain in fitted.workflow.chains.items():
        for position, operator in enumerate(chain):
            if isinstance(operator, LearningOperator) and (name, position) not in fitted.statistics:
                pending.setdefault(name, (position, operator))
    return pending


@dataclass(frozen=True)
class _FitTask:
    """What a worker needs to summarise a block for the operators that learn in this pass."""

    # Applies the operators that come before the pending one in each chain.
    transformation: Transformation
    pending: _PendingOperators

    def summarise(self, block: Block, stats: ReadStats) -> tuple[int, dict[str, Any]]:
        """Returns the block's number of rows, and the pending operator's summary for each column."""
        summaries = {}
        for name, (position, operator) in self.pending.items():
            with error_context(block.origin, name):
                earlier_operators = partial(self.transformation.apply_chain, name=name, stop=position)
                column = item_by_item(one_array(block.table, name), earlier_operators)
                summaries[name] = operator.summarise(items_of(column))
        return len(block.table), summaries


def _fit_pass(
    fitted: FittedWorkflow,
    dataset: RawDataset,
    budget: Budget,
    scratch: Path,
    listed: _ListedValues,
    known: Mapping[str, Vocabulary],
) -> None:
    """Makes one pass, and adds the statistic of each column's pending operator to `fitted.statistics`.

    A column's vocabulary in `known` is extended, and not learned from scratch.
    """
    pending = _pending_operators(fitted)
    # Features that share a statistic are summarised together, under the name of one of them.
    workflow = fitted.workflow
    owners = {
        name: (workflow.vocabulary_owner if isinstance(operator, Categorify) else workflow.item_feature)(name)
        for name, (_, operator) in pending.items()
    }
    accumulators = {
        name: operator.new_accumulator(scratch / f"column{number}.{len(fitted.statistics)}", budget)
        for number, (name, (_, operator)) in enumerate(pending.items())
        if owners[name] == name
    }
    for name in listed.keys() & accumulators.keys():
        if isinstance(operator := pending[name][1], Categorify):
            counts = np.full(len(listed[name]), max(operator.freq_threshold, 1))
            accumulators[name].add(counts_table(listed[name], counts))
    counters = [each for each in accumulators.values() if isinstance(each, ValueCounts)]
    task = _FitTask(Transformation(fitted.workflow, fitted.numeric_statistics), pending)
    row_count = 0
    for block_rows, summaries in dataset.map(_FitTask.summarise, task, scratch):
        row_count += block_rows
        for name, summary in summaries.items():
            accumulators[owners[name]].add(summary)
        while _total_bytes(counters) > max(budget.counts, 0):
            max(counters, key=lambda counter: counter.nbytes).spill()
    if not row_count:
        raise dataset.no_rows_error()

    has_spilled = any(counter.spills for counter in counters)
    if has_spilled:  # free the memory for DuckDB's merge
        for counter in counters:
            if counter.nbytes > budget.counts // (8 * len(counters)):
                counter.spill()

    def finish(_: None, name: str) -> Statistic:
        operator = pending[name][1]
        with error_context(Origin(dataset.name), name):
            if isinstance(operator, Categorify):
                counts = accumulators.pop(name)
                return operator.finish(counts, known.get(name), fitted.retention, fitted.generation)
            return operator.finish(accumulators.pop(name))

    names = list(accumulators)
    if known or has_spilled or _total_bytes(counters) >= budget.counts // 4:
        # DuckDB's merge takes all the memory, and must stay on the thread that receives signals.
        statistics: Iterator[Statistic] = (finish(None, name) for name in names)
    else:
        statistics = Workers(budget.workers).map(finish, None, names)
    learned = dict(zip(names, statistics, strict=True))
    for name, (position, _) in pending.items():
        fitted.statistics[name, position] = learned[owners[name]]


def _total_bytes(counters: Iterable[ValueCounts]) -> int:
    return sum(counter.nbytes for counter in counters)
