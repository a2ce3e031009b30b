"""The Localized and Distributed hash embeddings, with their files (src/embeddings/)."""

import os

import numpy as np

from . import _files
from ._optimizers import Optimizer
from ._process import abort, require

LOCALIZED, DISTRIBUTED = "LocalizedSlotSparseEmbeddingHash", "DistributedSlotSparseEmbeddingHash"


def find(known, order, keys):
    """The position of each key among `known`, which `order` sorts, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    positions = order[np.minimum(np.searchsorted(known, keys, sorter=order), len(known) - 1)]
    return np.where(known[positions] == keys, positions, -1)


def _sum_by(groups, values):
    """The distinct `groups`, which come sorted, and the sum of the values of each."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    return groups[starts], values if len(starts) == len(values) else np.add.reduceat(values, starts)


def _divisors(batch, combiner):
    """The mean counts every key of a slot, known or not."""
    counts = np.bincount(batch.cells, minlength=batch.rows * batch.slots)
    return np.maximum(counts, 1).astype(np.float32)[:, None] if combiner == "mean" else np.float32(1)


def combine(batch, vectors, combiner):
    """Pools one vector per key into [rows, slots, width]."""
    pooled = np.zeros((batch.rows * batch.slots, vectors.shape[1]), np.float32)
    cells, sums = _sum_by(batch.cells, vectors)
    pooled[cells] = sums
    return (pooled / _divisors(batch, combiner)).reshape(batch.rows, batch.slots, -1)


class _Shard:
    """One GPU's rows, in the order in which their keys arrived. Only those in use take memory here."""

    def __init__(self, width, optimizer, seed, slot_sizes):
        self._optimizer, self._slot_sizes = optimizer, slot_sizes
        self._random = np.random.default_rng(seed)
        self.keys = self.slots = self.order = self.last_steps = np.zeros(0, np.int64)
        self.vectors, self.states = np.zeros((0, width), np.float32), optimizer.new_states((0, width))

    def reserve(self, count):
        """A row's first value depends on its position alone, not on the key or slot that gets it."""
        present, width = self.vectors.shape
        if count <= present:
            return
        limits = 0.05
        if self._slot_sizes:
            blocks = np.searchsorted(np.cumsum(self._slot_sizes), np.arange(present, count), side="right")
            limits = np.take(self._slot_sizes, blocks, mode="clip")[:, None] ** -0.5
        fresh = self._random.uniform(-1, 1, (count - present, width)) * limits
        self.vectors = np.vstack([self.vectors, fresh.astype(np.float32)])
        self.states = np.concatenate([self.states, self._optimizer.new_states(fresh.shape)], axis=1)
        self.last_steps = np.pad(self.last_steps, (0, len(fresh)), constant_values=1)

    def append(self, keys, slots):
        self.keys, self.slots = np.append(self.keys, keys), np.append(self.slots, slots)
        self.order = np.argsort(self.keys, kind="stable")
        self.reserve(len(self.keys))

    def rows(self, keys, slots, training):
        rows = find(self.keys, self.order, keys)
        if training and (missing := np.flatnonzero(rows < 0)).size:
            firsts = missing[np.sort(np.unique(keys[missing], return_index=True)[1])]
            self.append(keys[firsts], slots[firsts])
            rows[missing] = find(self.keys, self.order, keys[missing])
        return rows


class Embedding:
    def __init__(self, params, gpus, seed):
        if params.embedding_type not in (LOCALIZED, DISTRIBUTED):
            raise NotImplementedError(f"the stand-in does not simulate {params.embedding_type}")
        require(params.combiner in ("sum", "mean"), f"No such combiner type: {params.combiner}")
        require(params.embedding_vec_size >= 1, "embedding_vec_size < 1")
        require(params.embedding_vec_size <= 1024, "the embedding_vec_size can not be more than 1024")
        self.params, self._width, self._optimizer = (
            params,
            params.embedding_vec_size,
            Optimizer(params.optimizer),
        )
        self._by_slot = params.embedding_type == LOCALIZED

        is_lazy = (params.optimizer.optimizer_type, params.optimizer.update_type) == ("Adam", "LazyGlobal")
        row_bytes = 4 * self._width * (1 + self._optimizer.state_count + is_lazy)
        self._capacity = params.workspace_size_per_gpu_in_mb * 2**20 // row_bytes
        self.max_vocabulary_size_global = self._total_capacity = self._capacity * gpus
        sizes = [params.slot_size_array[gpu::gpus] if self._by_slot else [] for gpu in range(gpus)]
        if any(sizes):
            self._capacity, self._total_capacity = max(map(sum, sizes)), sum(params.slot_size_array)
        self._shards = [_Shard(self._width, self._optimizer, [*seed, gpu], sizes[gpu]) for gpu in range(gpus)]

    def _shares(self, keys, slots):
        """Each GPU's shard, with the positions of the keys that it owns."""
        owners = (slots if self._by_slot else keys) % len(self._shards)
        return [(shard, np.flatnonzero(owners == gpu)) for gpu, shard in enumerate(self._shards)]

    def forward(self, batch, training):
        """Training gives a new key the next row. Evaluation gives it zeros."""
        slots, self._batch, self._used = batch.cells % batch.slots, batch, []
        vectors = np.zeros((len(batch.keys), self._width), np.float32)
        for shard, owned in self._shares(batch.keys, slots):
            rows = shard.rows(batch.keys[owned], slots[owned], training)
            vectors[owned[rows >= 0]] = shard.vectors[rows[rows >= 0]]
            self._used.append((shard, owned, rows))
        return combine(batch, vectors, self.params.combiner)

    def update(self, gradient, lr):
        self._optimizer.step += 1
        gradient = gradient.reshape(-1, self._width) / _divisors(self._batch, self.params.combiner)
        for shard, owned, rows in self._used:
            order = np.argsort(rows, kind="stable")
            rows, sums = _sum_by(rows[order], gradient[self._batch.cells[owned[order]]])
            self._optimizer.update_rows(shard, rows, sums, lr)

    def check_overflow(self):
        for gpu, shard in enumerate(self._shards):
            if len(shard.keys) > self._capacity:
                abort(
                    f"Runtime vocabulary size {len(shard.keys)} exceeds max_vocabulary_size_per_gpu "
                    f"{self._capacity} on GPU {gpu}"
                )

    def save(self, folder):
        keys = np.concatenate([shard.keys for shard in self._shards])
        require(len(keys) <= self._total_capacity, "required download size is larger than hash table")
        os.makedirs(folder, exist_ok=True)
        _files.write_with_mpi(f"{folder}/key", keys)
        if self._by_slot:
            _files.write_with_mpi(
                f"{folder}/slot_id", np.concatenate([shard.slots for shard in self._shards])
            )
        vectors = np.vstack([shard.vectors[: len(shard.keys)] for shard in self._shards])
        _files.write_with_mpi(f"{folder}/emb_vector", vectors)

    def load(self, folder):
        keys, vectors = (
            _files.read(f"{folder}/key", np.int64),
            _files.read(f"{folder}/emb_vector", np.float32),
        )
        slots = _files.read(f"{folder}/slot_id", np.int64) if self._by_slot else np.zeros_like(keys)
        require(
            len(slots) == len(keys) and len(vectors) == len(keys) * self._width, "file size is not correct"
        )
        require(len(keys) <= self._total_capacity, "hash table file size is larger than hash table")
        for gpu, (shard, owned) in enumerate(self._shares(keys, slots)):
            if len(shard.keys):
                raise NotImplementedError("the stand-in loads only into an empty table")
            require(len(owned) <= self._capacity, f"The size of hash table on GPU{gpu} is out of range")
            shard.append(keys[owned], slots[owned])
            shard.vectors[: len(owned)] = vectors.reshape(-1, self._width)[owned]

    def _state_blocks(self):
        """The dump has each state in turn, and within it each GPU's whole capacity."""
        blocks = [(state, shard) for state in range(self._optimizer.state_count) for shard in self._shards]
        return {number * self._capacity * self._width: block for number, block in enumerate(blocks)}

    def save_states(self, path):
        if blocks := self._state_blocks():
            pieces = {
                4 * start: shard.states[state, : self._capacity] for start, (state, shard) in blocks.items()
            }
            _files.write(path, pieces, 4 * len(blocks) * self._capacity * self._width)

    def load_states(self, path):
        for start, (state, shard) in self._state_blocks().items():
            values = _files.read_part(path, self._capacity * self._width, start).reshape(-1, self._width)
            shard.reserve(np.flatnonzero(values.any(axis=1)).max(initial=-1) + 1)
            shard.states[state, : self._capacity] = values[: len(shard.vectors)]
