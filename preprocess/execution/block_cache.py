"""A disk cache of parsed and checked blocks, so that the next pass needn't parse the raw files again."""

from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from ctrforge.data.decode import Origin, one_array
from preprocess.readers.block import Block
from preprocess.readers.values import TEXT
from preprocess.vocabulary.dictionary import dictionary_encode
from preprocess.workflow.definition import Workflow
from preprocess.workflow.operators import Categorify

# The column for `Origin.kept`. The NUL character keeps its name apart from every column of a user's file.
_KEPT_COLUMN = "\0kept"


@dataclass(frozen=True)
class CachedBlock:
    """A parsed block that is stored in a temporary Arrow file."""

    file: Path
    origin: Origin
    nbytes: int

    @classmethod
    def write(cls, block: Block, file: Path) -> "CachedBlock":
        kept = block.origin.kept
        table = block.table if kept is None else block.table.append_column(_KEPT_COLUMN, [kept])
        with pa.OSFile(str(file), "wb") as sink:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            return cls(file, replace(block.origin, kept=None), sink.tell())

    def read(self, delete: bool) -> Block:
        """Loads the block. With `delete`, its file is removed afterwards."""
        with pa.OSFile(str(self.file)) as source:
            table = pa.ipc.open_stream(source).read_all()
        if delete:
            self.file.unlink()
        if _KEPT_COLUMN not in table.column_names:
            return Block(table, self.origin)
        return Block(
            table.drop_columns(_KEPT_COLUMN), replace(self.origin, kept=table[_KEPT_COLUMN].to_numpy())
        )


def encode_categoricals(block: Block, workflow: Workflow) -> Block:
    """Dictionary-encodes the text columns whose first operator is Categorify, to save disk and lookups."""
    columns = {name: one_array(block.table, name) for name in block.table.column_names}
    for name, chain in workflow.chains.items():
        if chain and isinstance(chain[0], Categorify) and columns[name].type == TEXT:
            columns[name] = dictionary_encode(columns[name])
    return Block(pa.table(columns), block.origin)
