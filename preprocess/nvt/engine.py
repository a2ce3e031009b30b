"""Has the real NVTabular learn a recipe's statistics.

It runs in a process of its own, because it needs older libraries than ours. It is given rows that have been
read and checked here, with categories as text, and the rows are then transformed here too. That keeps clear
of what it would get wrong in silence, and gives training the very code that scores raw rows later.
"""

import importlib.util
import json
import math
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.data.decode import one_array
from ctrforge.errors import DataError, EngineError, SettingsError
from ctrforge.runtime.processes import end_with_parent
from preprocess.execution.fit import no_rows_error
from preprocess.execution.raw_dataset import RawDataset, error_context
from preprocess.nvt.vocabularies import read_vocabulary
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import as_numbers, as_text, items_of
from preprocess.settings import PreprocessSettings
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary
from preprocess.workflow.definition import Workflow
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import (
    Categorify,
    FillMedian,
    HashBucket,
    LearningOperator,
    Normalize,
    Split,
    Statistic,
)
from preprocess.workflow.statistics import Median, Scale

_SHARES = {"part_mem_fraction": 0.1, "device_limit_frac": 0.6, "device_pool_frac": 0.9}
# Its variance is a difference of sums of squares, which leaves this much of a constant.
_ROUNDING = 1e-6


def fit_on_nvtabular(
    workflow: Workflow, rows: RawDataset, settings: PreprocessSettings, scratch: Path
) -> FittedWorkflow:
    python = _find_python(settings)
    learning = [
        name
        for name, chain in workflow.chains.items()
        if any(isinstance(op, LearningOperator) for op in chain)
    ]
    files = _write_columns(workflow, learning, rows, scratch)
    plan = {
        "columns": {
            f"c{n}": {"file": str(files[name]), "steps": _steps(workflow, name)}
            for n, name in enumerate(learning)
            if name in files
        },
        "scheduler": settings.scheduler,
        **{name: getattr(settings, name) or default for name, default in _SHARES.items()},
    }
    (scratch / "plan.json").write_text(json.dumps(plan))
    script = shutil.copy(Path(__file__).with_name("script.py"), scratch / "fit_on_nvtabular.py")
    done = subprocess.run(
        [python, script], cwd=scratch, capture_output=True, text=True, preexec_fn=end_with_parent
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].rstrip(".")
        if "No module named" in cause:
            raise SettingsError(
                f"{python} can't run NVTabular ({cause}). Name one that can with --nvtabular_python."
            )
        raise EngineError(f"NVTabular failed: {cause}. The embedded engine learns the same statistics.")
    learned = json.loads((scratch / "learned.json").read_text())
    statistics = {
        (name, position): _statistic(operator, learned.get(f"c{n}.{position}"), scratch, f"c{n}", name)
        for n, name in enumerate(learning)
        for position, operator in enumerate(workflow.chains[name])
        if isinstance(operator, LearningOperator)
    }
    return FittedWorkflow(
        workflow, statistics, frozenset(n for n in workflow.chains if rows.stats.counters[n, "list"])
    )


def _find_python(settings: PreprocessSettings) -> str:
    usual = sys.executable if importlib.util.find_spec("nvtabular") else "python3"
    if (python := shutil.which(settings.nvtabular_python or usual)) is None:
        raise SettingsError(
            f"--nvtabular_python: {settings.nvtabular_python or usual} can't be run. Check the path."
        )
    return str(Path(python).absolute())


def _steps(workflow: Workflow, name: str) -> list[dict[str, Any]]:
    steps = []
    for position, operator in enumerate(workflow.chains[name]):
        arguments = asdict(operator)
        if isinstance(operator, HashBucket):
            raise SettingsError(
                f"NVTabular's HashBucket differs, so it can't fit what follows it in {name!r}. "
                "Leave --engine out."
            )
        if isinstance(operator, Categorify):  # it takes only one limit; the cut to max_size is made here
            kept = operator.max_size and operator.max_size - operator.first_id + 3
            arguments = (
                {"freq_threshold": operator.freq_threshold}
                if operator.freq_threshold > 1
                else {"max_size": kept}
            )
        if not isinstance(operator, Split):
            steps.append({"position": position, "operator": type(operator).__name__, "arguments": arguments})
    return steps


def _items(
    context: tuple[Workflow, list[str]], block: Block, stats: ReadStats
) -> tuple[int, dict[str, pa.Array]]:
    (workflow, names), columns = context, {}
    for name in names:
        items = items_of(one_array(block.table, name))
        with error_context(block.origin, name):
            is_text = next(op for op in workflow.chains[name] if not isinstance(op, Split)).reads_text
            columns[name] = (
                as_text(items).drop_null().cast(pa.string())
                if is_text
                else pa.array(as_numbers(items), from_pandas=True)
            )
    return len(block.table), columns


def _write_columns(workflow: Workflow, names: list[str], rows: RawDataset, scratch: Path) -> dict[str, Path]:
    """A file for each, as lists differ in length. NVTabular fails on empty ones, which are left out."""
    writers: dict[str, pq.ParquetWriter] = {}
    filled, count = set(), 0
    for block_rows, columns in rows.map(_items, (workflow, names)):
        count += block_rows
        for number, (name, items) in enumerate(columns.items()):
            table = pa.table({f"c{number}": items})
            if name not in writers:
                writers[name] = pq.ParquetWriter(scratch / f"c{number}.parquet", table.schema)
            if len(items):
                writers[name].write_table(table)
            if items.null_count < len(items):
                filled.add(name)
    for writer in writers.values():
        writer.close()
    if not count:
        raise no_rows_error(rows)
    return {name: Path(writer.where).absolute() for name, writer in writers.items() if name in filled}


def _statistic(operator: LearningOperator, learned: Any, scratch: Path, alias: str, name: str) -> Statistic:
    if isinstance(operator, FillMedian):
        return Median(learned or 0.0)
    if isinstance(operator, Normalize):
        mean, std = learned or (0.0, 0.0)
        if not math.isfinite(mean + std):
            raise DataError(f"NVTabular can't find the deviation of column {name!r}. Leave --engine out.")
        return Scale(mean, std if std > _ROUNDING * abs(mean) else 0.0)
    assert isinstance(operator, Categorify)
    (table,) = read_vocabulary(scratch / "categories", alias)[0].parts if learned else [FIELDS.empty_table()]
    return Vocabulary((pa.table(table).slice(0, operator.most_values(0)),))
