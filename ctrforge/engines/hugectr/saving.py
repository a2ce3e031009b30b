"""Checks the files that HugeCTR saves. HugeCTR only logs a failed save, and carries on."""

import json
from pathlib import Path

from ctrforge.engines.hugectr.lowering import restore_projections
from ctrforge.errors import EngineError, ModelError
from ctrforge.graph.graph import Graph
from ctrforge.io.paths import read_json
from ctrforge.store.model import read_graph
from ctrforge.store.weights import ModelFiles, dense_optimizer_count, read_statistics


def mend_graph_file(file: Path, graph: Graph) -> None:
    """Puts back what `graph_to_json` leaves out. Raises ModelError if the file does not describe `graph`."""
    written, content = read_graph(file), read_json(file, ModelError)
    if written.shapes != graph.shapes:
        raise ModelError(f"{file.name} is not the graph that was trained.")
    if restore_projections(content, graph):
        file.write_text(json.dumps(content, indent=2, sort_keys=True))


def saved_names(folder: Path, files: ModelFiles, graph: Graph, states: int) -> list[str]:
    """The files in `folder` that are worth keeping. The optimizer's dumps count only if `states` is not 0."""
    names = [files.graph, files.dense, files.statistics]
    for position in range(len(graph.tables)):
        names += [f"{files.table(position)}/{name}" for name in ("key", "slot_id", "emb_vector")]
    if states:
        names += [files.dense_optimizer, *map(files.table_optimizer, range(len(graph.tables)))]
    return [name for name in names if (folder / name).is_file()]


def check_saved_files(folder: Path, files: ModelFiles, graph: Graph, states: int) -> None:
    """Raises EngineError unless the weights, and the optimizer's `states` beside each weight, are whole."""

    def size(name: str) -> int:
        if not (folder / name).is_file():
            raise _incomplete(f"{name} is missing")
        return (folder / name).stat().st_size

    expected = {files.dense: 4 * graph.dense_parameter_count}
    if states:
        expected[files.dense_optimizer] = 4 * dense_optimizer_count(graph.dense_parameter_count, states)
    for position, node in enumerate(graph.tables):
        table, row_bytes = files.table(position), 4 * node.layer.width
        if not (keys := size(f"{table}/key") // 8):
            raise _incomplete(f"{table} has no keys")
        expected |= {f"{table}/key": 8 * keys, f"{table}/emb_vector": keys * row_bytes}
        if node.layer.shard_by == "slot":
            expected[f"{table}/slot_id"] = 8 * keys
        if states:  # the dump has a row for all of the table's capacity, used or not
            rows, rest = divmod(size(files.table_optimizer(position)), states * row_bytes)
            if rest or rows < keys:
                raise _incomplete(f"{files.table_optimizer(position)} is too short")
    for name, needed in expected.items():
        if size(name) != needed:
            raise _incomplete(f"{name} has {size(name):,} bytes, but the model needs {needed:,}")
    if graph.batch_norms:
        try:
            read_statistics(folder / files.statistics, graph)
        except ModelError:
            raise _incomplete(f"{files.statistics} lacks the BatchNorm layers' statistics") from None


def _incomplete(cause: str) -> EngineError:
    return EngineError(
        f"HugeCTR did not save the whole model: {cause}. See its log, and the free space under $TMPDIR."
    )
