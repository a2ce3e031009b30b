"""Learns a workflow's statistics with the real NVTabular, for --engine nvtabular.

NVTabular runs in a separate process, because it needs older libraries than ctrforge. ctrforge still reads and
checks the rows, and passes categories as text, which avoids values that NVTabular would silently get wrong.
ctrforge also transforms the rows, so that training and scoring share one code path.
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
from ctrforge.data.schema import FIRST_ID
from ctrforge.errors import DataError, EngineError, SettingsError
from ctrforge.runtime.processes import end_with_parent
from preprocess.execution.fit import list_columns
from preprocess.execution.raw_dataset import RawDataset, error_context
from preprocess.nvt.vocabularies import read_vocabulary
from preprocess.readers.block import Block, ReadStats
from preprocess.readers.values import as_numbers, as_text, items_of
from preprocess.settings import PreprocessSettings
from preprocess.vocabulary.vocabulary import FIELDS, Vocabulary
from preprocess.workflow.definition import Workflow
from preprocess.workflow.derived import DatePart
from preprocess.workflow.encoders import Encoder
from preprocess.workflow.fitted import FittedWorkflow
from preprocess.workflow.operators import (
    Categorify,
    FillMedian,
    HashBucket,
    LearningOperator,
    Normalize,
    QuantileBuckets,
    Split,
    Statistic,
)
from preprocess.workflow.statistics import MeanStd, Median

_DEFAULT_MEMORY_FRACTIONS = {"part_mem_fraction": 0.1, "device_limit_frac": 0.6, "device_pool_frac": 0.9}
# NVTabular subtracts sums of squares, so a constant column's deviation can be this fraction of its mean.
_RELATIVE_STD_NOISE = 1e-6


def fit_on_nvtabular(
    workflow: Workflow, dataset: RawDataset, settings: PreprocessSettings, scratch: Path
) -> FittedWorkflow:
    """Fits the workflow by running script.py in NVTabular's environment, with files in `scratch`."""
    for name, feature in workflow.features.items():
        if name in workflow.sequences:
            raise SettingsError(
                f"--engine nvtabular can't fit the sequence {name!r}: sequences are fitted by ctrforge only.",
                "Leave --engine out.",
            )
        if feature.group or any(isinstance(op, Encoder | QuantileBuckets) for op in feature.chain):
            raise SettingsError(
                f"--engine nvtabular can't fit {name!r}: encoders, quantile buckets and shared vocabularies "
                "are fitted by ctrforge only.",
                "Leave --engine out.",
            )
    python = _find_python(settings)
    learning = [
        name
        for name, chain in workflow.chains.items()
        if any(isinstance(op, LearningOperator) for op in chain)
    ]
    # NVTabular sees each column under a plain alias, because it builds file names from column names.
    aliases = {name: f"c{number}" for number, name in enumerate(learning)}
    files = _write_columns(workflow, aliases, dataset, scratch)
    plan = {
        "columns": {
            alias: {"file": str(files[name]), "steps": _nvtabular_steps(workflow, name)}
            for name, alias in aliases.items()
            if name in files
        },
        "scheduler": settings.scheduler,
        **{name: getattr(settings, name) or default for name, default in _DEFAULT_MEMORY_FRACTIONS.items()},
    }
    (scratch / "plan.json").write_text(json.dumps(plan))
    script = shutil.copy(Path(__file__).with_name("script.py"), scratch / "fit_on_nvtabular.py")
    process = subprocess.run(
        [python, script], cwd=scratch, capture_output=True, text=True, preexec_fn=end_with_parent
    )
    if process.returncode:
        cause = process.stderr.strip().rpartition("\n")[2].rstrip(".")
        if "No module named" in cause:
            raise SettingsError(
                f"{python} can't run NVTabular ({cause}). Name a Python that can with --nvtabular_python."
            )
        raise EngineError(f"NVTabular failed: {cause}. The embedded engine learns the same statistics.")
    learned = json.loads((scratch / "learned.json").read_text())
    statistics = {}
    for name, alias in aliases.items():
        for position, operator in enumerate(workflow.chains[name]):
            if isinstance(operator, LearningOperator):
                result = learned.get(f"{alias}.{position}")
                statistics[name, position] = _read_statistic(operator, result, scratch, alias, name)
    return FittedWorkflow(workflow, statistics, list_columns(workflow, dataset))


def _find_python(settings: PreprocessSettings) -> str:
    """The absolute path of the Python interpreter in which NVTabular is to run."""
    default = sys.executable if importlib.util.find_spec("nvtabular") else "python3"
    wanted = settings.nvtabular_python or default
    python = shutil.which(wanted)
    if python is None:
        raise SettingsError(f"--nvtabular_python: {wanted} can't be run. Check the path.")
    return str(Path(python).absolute())


def _nvtabular_steps(workflow: Workflow, name: str) -> list[dict[str, Any]]:
    """A column's chain as JSON data: the names and arguments of the matching NVTabular operators."""
    steps = []
    for position, operator in enumerate(workflow.chains[name]):
        arguments = asdict(operator)
        if isinstance(operator, HashBucket):
            raise SettingsError(
                f"NVTabular's HashBucket differs, so it can't fit what follows it in {name!r}. "
                "Leave --engine out."
            )
        if isinstance(operator, Categorify):
            # NVTabular takes only one of the two limits, so `_read_statistic` applies max_size again.
            if operator.freq_threshold > 1:
                arguments = {"freq_threshold": operator.freq_threshold}
            elif operator.max_size:
                arguments = {"max_size": operator.max_size - operator.first_id + FIRST_ID}
            else:
                arguments = {"max_size": 0}
        if not isinstance(operator, Split | DatePart):
            steps.append({"position": position, "operator": type(operator).__name__, "arguments": arguments})
    return steps


def _operator_inputs(
    context: tuple[Workflow, list[str]], block: Block, stats: ReadStats
) -> tuple[int, dict[str, pa.Array]]:
    """A block's number of rows, and each named column's items as the text or numbers for NVTabular."""
    workflow, names = context
    columns = {}
    for name in names:
        items = items_of(one_array(block.table, name))
        with error_context(block.origin, name):
            first_operator = next(op for op in workflow.chains[name] if not isinstance(op, Split | DatePart))
            if first_operator.reads_text:
                columns[name] = as_text(items).drop_null().cast(pa.string())
            else:
                columns[name] = pa.array(as_numbers(items), from_pandas=True)
    return len(block.table), columns


def _write_columns(
    workflow: Workflow, aliases: dict[str, str], dataset: RawDataset, scratch: Path
) -> dict[str, Path]:
    """Writes each column's items to a Parquet file for NVTabular, and returns the files by column.

    Each column has a separate file, because list columns differ in their number of items. Columns without any
    value are left out of the result, because NVTabular fails on them.
    """
    writers: dict[str, pq.ParquetWriter] = {}
    non_empty = set()
    count = 0
    for block_rows, columns in dataset.map(_operator_inputs, (workflow, list(aliases))):
        count += block_rows
        for name, items in columns.items():
            table = pa.table({aliases[name]: items})
            if name not in writers:
                writers[name] = pq.ParquetWriter(scratch / f"{aliases[name]}.parquet", table.schema)
            if len(items):
                writers[name].write_table(table)
            if items.null_count < len(items):
                non_empty.add(name)
    for writer in writers.values():
        writer.close()
    if not count:
        raise dataset.no_rows_error()
    return {name: Path(writer.where).absolute() for name, writer in writers.items() if name in non_empty}


def _read_statistic(
    operator: LearningOperator, learned: Any, scratch: Path, alias: str, name: str
) -> Statistic:
    """Converts what NVTabular learned for an operator to our statistic.

    `learned` is the operator's entry in learned.json, or None if the column had no value.
    """
    if isinstance(operator, FillMedian):
        return Median(learned or 0.0)
    if isinstance(operator, Normalize):
        mean, std = learned or (0.0, 0.0)
        if not math.isfinite(mean + std):
            raise DataError(f"NVTabular can't find the deviation of column {name!r}. Leave --engine out.")
        return MeanStd(mean, std if std > _RELATIVE_STD_NOISE * abs(mean) else 0.0)
    assert isinstance(operator, Categorify)
    (table,) = read_vocabulary(scratch / "categories", alias)[0].parts if learned else [FIELDS.empty_table()]
    return Vocabulary((pa.table(table).slice(0, operator.max_new_values(0)),))
