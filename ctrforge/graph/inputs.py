"""`Inputs`, the first argument of a model function."""

from functools import cached_property

from ctrforge.data.schema import Schema
from ctrforge.errors import GraphError, listing, suggestion
from ctrforge.graph.functions import Categorical, concat
from ctrforge.graph.layers.routing import Slice
from ctrforge.graph.tensor import Tensor, apply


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
    def sparse(self) -> Categorical:
        """The categorical columns, to pass to `embedding`."""
        return Categorical(tuple(self._slots[name] for name in self._names if name in self._slots))

    @cached_property
    def dense(self) -> Tensor:
        """The continuous columns, as a tensor `[batch, columns]`. It is `empty` if there are none."""
        # The start and stop of each run of selected columns that are adjacent in the data.
        runs: list[tuple[int, int]] = []
        positions = [self._schema.dense.index(name) for name in self._names if name not in self._slots]
        for position in positions:
            if runs and runs[-1][1] == position:
                runs[-1] = (runs[-1][0], position + 1)
            else:
                runs.append((position, position + 1))
        if runs == [(0, len(self._schema.dense))]:
            return self._all_dense
        if not runs:
            return Tensor((1, 0))
        # One Slice serves all the runs, and HugeCTR wants its ranges in ascending order.
        ranges = tuple(sorted(runs))
        parts = dict(zip(ranges, apply(Slice(ranges), self._all_dense), strict=True))
        return concat(*(parts[run] for run in runs))

    def select(self, *names: str) -> "Inputs":
        """Returns the inputs with only the named feature columns, in that order."""
        for name in names:
            if name not in self._names:
                near = suggestion(str(name), self._names)
                raise GraphError(f"select: there is no feature {name!r} among {listing(self._names)}.{near}")
            if names.count(name) > 1:
                raise GraphError(f"select: {name!r} is named twice.", "Name each column once.")
        return Inputs(self._schema, self._all_dense, names)
