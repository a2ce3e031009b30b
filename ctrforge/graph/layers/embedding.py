"""The embedding layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ctrforge.errors import GraphError
from ctrforge.graph.layers.base import LAYER_TYPES, Layer, Shape, check_size

MAX_WIDTH = 1024


@dataclass(frozen=True)
class Embedding(Layer):
    """An embedding table with its lookup, which pools each slot's keys into one vector of `width`.

    Rows start within ±0.05, or with `slot_sizes` within ±sqrt(1 / their slot's size). Training leaves
    the rows of a table that is not `trainable` as they start.
    """

    stem = "sparse_embedding"
    # HugeCTR's embedding type for each value of `shard_by`.
    TYPES: ClassVar[dict[str, str]] = {
        "slot": "LocalizedSlotSparseEmbeddingHash",
        "key": "DistributedSlotSparseEmbeddingHash",
    }

    width: int
    combiner: str = "sum"
    shard_by: str = "slot"
    slot_sizes: tuple[int, ...] = ()
    trainable: bool = True

    @property
    def type(self) -> str:
        return self.TYPES[self.shard_by]

    @property
    def is_sized_by_slots(self) -> bool:
        """Whether `slot_sizes` are given and take effect. A table that is sharded by key ignores them."""
        return bool(self.slot_sizes) and self.shard_by == "slot"

    def output_shapes(self, *inputs: Shape) -> list[Shape]:
        check_size("the width", self.width)
        if self.width > MAX_WIDTH:
            raise GraphError(f"the width is {self.width}, and HugeCTR allows at most {MAX_WIDTH}.")
        if self.combiner not in ("sum", "mean"):
            raise GraphError(f"the combiner must be 'sum' or 'mean', not {self.combiner!r}.")
        if self.is_sized_by_slots and len(self.slot_sizes) != inputs[0][1]:
            raise GraphError(f"it has {len(self.slot_sizes)} slot sizes for {inputs[0][1]} slots.")
        return [(*inputs[0], self.width)]

    def initial_limits(self, slot_count: int) -> list[float]:
        """Returns, for each slot, the bound of the uniform distribution that its new rows are drawn from."""
        if self.is_sized_by_slots:
            return [math.sqrt(1 / max(size, 1)) for size in self.slot_sizes]
        return [0.05] * slot_count

    def to_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments of `hugectr.SparseEmbedding`."""
        sizes = {"slot_size_array": self.slot_sizes} if self.slot_sizes else {}
        return {
            "embedding_type": self.type,
            "embedding_vec_size": self.width,
            "combiner": self.combiner,
            **sizes,
        }

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Embedding":
        shard_by = {name: shard_by for shard_by, name in cls.TYPES.items()}[arguments["embedding_type"]]
        sizes = tuple(arguments.get("slot_size_array", ()))
        return cls(arguments["embedding_vec_size"], arguments["combiner"], shard_by, sizes)

    def to_json(self) -> dict[str, Any]:
        details = self.to_arguments()
        del details["embedding_type"]
        # HugeCTR freezes a table by a call, and ignores this entry.
        return {"sparse_embedding_hparam": details, **({} if self.trainable else {"trainable": False})}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Embedding":
        layer = cls.from_arguments({"embedding_type": entry["type"], **entry["sparse_embedding_hparam"]})
        return replace(layer, trainable=entry.get("trainable", True))


# HugeCTR has a type name for each way of sharding, so the class is registered under both.
LAYER_TYPES.update(dict.fromkeys(Embedding.TYPES.values(), LAYER_TYPES.pop("Embedding")))
