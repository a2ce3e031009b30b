"""`Inputs`, the first argument of a model function."""

from functools import cached_property

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, listing, suggestion
from ctrforge.graph.indexing import take
from ctrforge.graph.lookups import Categorical
from ctrforge.graph.tensor import Tensor


class Inputs:
    """The feature columns that a model function receives: all of a dataset's, or a selection of them.

    `dense` is a tensor of the continuous columns, and `sparse` holds the categorical ones for `embedding`.
    """

    def __init__(self, schema: Schema, all_dense: Tensor, names: tuple[str, ...] | None = None) -> None:
        self._schema = schema
        self._all_dense = all_dense
        self._slots = {slot.name: slot for slot in schema.slots}
        self._names = (*self._slots, *schema.dense) if names is None else names

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the label columns."""
        return self._schema.labels

    @property
    def regression_labels(self) -> tuple[str, ...]:
        """The names of the labels that are quantities."""
        return self._schema.labels_of("regression")

    @property
    def known_after(self) -> dict[str, str]:
        """For each label that the training rows have only where another is 1, the name of that other."""
        return dict(self._schema.known_after)

    @property
    def positive_rates(self) -> dict[str, float]:
        """For each of several binary labels, the share of 1 in the training rows, if the data records it."""
        return dict(self._schema.positive_rates)

    @property
    def sparse(self) -> Categorical:
        """The categorical columns, to pass to `embedding`."""
        return Categorical(tuple(self._slots[name] for name in self._names if name in self._slots))

    @cached_property
    def dense(self) -> Tensor:
        """The continuous columns, as a tensor `[batch, columns]`. It is `empty` if there are none."""
        names = [name for name in self._names if name not in self._slots]
        # Checkpoints hold a hash of the graph, and those of earlier releases have no spare output here.
        return take(self._all_dense, list(map(self._schema.dense.index, names)), with_spare_output=False)

    @property
    def sequences(self) -> dict[str, str]:
        """For each column that `--sequence` made, the name of the column whose ids it has."""
        return {slot.name: slot.ids_of for slot in self.sparse.slots if slot.ids_of and slot.is_list}

    def select(self, *names: str) -> "Inputs":
        """Returns the inputs with only the named feature columns, in that order."""
        for name in names:
            if name not in self._names:
                near = suggestion(str(name), self._names)
                raise GraphError(f"select: there is no feature {name!r} among {listing(self._names)}.{near}")
            if names.count(name) > 1:
                raise GraphError(f"select: {name!r} is named twice.", "Name each column once.")
        return Inputs(self._schema, self._all_dense, names)

    def drop(self, *names: str) -> "Inputs":
        """Returns the inputs without the named feature columns."""
        self.select(*dict.fromkeys(names))  # refuses unknown names
        return self.select(*(name for name in self._names if name not in names))
