"""Blocks that a pass has parsed and checked, kept on disk so that the next needn't do that again."""

from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from ctrforge.data.decode import Origin, one_array
from preprocess.readers.block import Block
from preprocess.readers.values import TEXT
from preprocess.vocabulary.dictionary import dictionary_encode
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Categorify

# Holds `Origin.kept`, under a name that no file has.
_KEPT_COLUMN = "\0kept"


@dataclass(frozen=True)
class ParsedBlock:
    file: Path
    origin: Origin
    size: int

    @classmethod
    def write(cls, block: Block, file: Path) -> "ParsedBlock":
        kept = block.origin.kept
        table = block.table if kept is None else block.table.append_column(_KEPT_COLUMN, [kept])
        with pa.OSFile(str(file), "wb") as sink:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            return cls(file, replace(block.origin, kept=None), sink.tell())

    def read(self, for_the_last_time: bool) -> Block:
        with pa.OSFile(str(self.file)) as source:
            table = pa.ipc.open_stream(source).read_all()
        if for_the_last_time:
            self.file.unlink()
        if _KEPT_COLUMN not in table.column_names:
            return Block(table, self.origin)
        return Block(
            table.drop_columns(_KEPT_COLUMN), replace(self.origin, kept=table[_KEPT_COLUMN].to_numpy())
        )


def compacted(block: Block, workflow: Workflow) -> Block:
    """With each string once, in the columns that go straight into Categorify."""
    columns = {name: one_array(block.table, name) for name in block.table.column_names}
    for name, chain in workflow.chains.items():
        if chain and isinstance(chain[0], Categorify) and columns[name].type == TEXT:
            columns[name] = dictionary_encode(columns[name])
    return Block(pa.table(columns), block.origin)
