"""Finds a batch's distinct keys and the bags in which each occurs, on one thread or on many."""

import numpy as np

from ctrforge.engines.embedded.cpu.kernels import partitioning
from ctrforge.engines.embedded.cpu.kernels.calls import CALL_WORDS, run_tasks
from ctrforge.engines.embedded.tables.growing import power_of_two
from ctrforge.engines.embedded.tables.key_kernels import group_bags, number_keys
from ctrforge.jit.decorators import Native

# Partitioning the keys is more work, which pays from this many tasks on, each with at least this many keys.
_MIN_TASKS, _MIN_TASK_KEYS = 3, 1024


class DistinctKeys:
    """The distinct keys of the latest batch, in arrays that serve batches of up to `capacity` keys.

    Key `i` of the batch is `keys[numbers[i]]`. The order of `keys` depends on the number of threads.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._keys = np.empty(capacity, np.int64)
        self.numbers, self._first_bags, self._bags = np.empty((3, capacity), np.int32)
        self._starts = np.zeros(capacity + 2, np.int32)
        self._seen = np.empty(power_of_two(2 * capacity), np.int32)
        self._batch = np.zeros(3, np.int64)
        self._tasks = 0

    def find(self, values: np.ndarray, offsets: np.ndarray, threads: int) -> None:
        """Deduplicates a batch, in which bag `b` holds `values[offsets[b]:offsets[b + 1]]`."""
        self._size, self._offsets = len(values), offsets
        tasks = min(threads, self.capacity // _MIN_TASK_KEYS)
        self._is_partitioned = tasks >= _MIN_TASKS
        if not self._is_partitioned:
            count = number_keys(values, offsets, self._seen, self._keys, self._first_bags, self.numbers)
            self.keys = self._keys[:count]
            return
        if tasks != self._tasks:
            self._record_rounds(tasks)
        values, offsets = np.ascontiguousarray(values, np.int64), np.ascontiguousarray(offsets, np.int64)
        self._batch[:] = values.ctypes.data, offsets.ctypes.data, len(offsets) - 1
        for calls in self._rounds:
            run_tasks(calls, self._task_starts, tasks)
        self.keys = self._keys[: sum(self._counts.tolist())]

    def in_batch_order(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sorts ascending indices into `keys` by first occurrence. Returns them, and each key's first bag."""
        if not self._is_partitioned:
            return chosen, self._first_bags[chosen]
        chosen = chosen[self._origins[chosen, 0].argsort()]
        return chosen, self._origins[chosen, 1]

    def grouped_bags(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `starts` and `bags`. Key `k` occurs in `bags[starts[k]:starts[k + 1]]`, which ascend."""
        starts = self._starts[: len(self.keys) + 2]
        if not self._is_partitioned:
            group_bags(self.numbers[: self._size], self._offsets, starts, self._bags)
        return starts, self._bags

    def _record_rounds(self, tasks: int) -> None:
        """Records the three rounds of calls that deduplicate a batch in `tasks` partitions."""

        def calls(kernel: Native, *arrays: np.ndarray) -> np.ndarray:
            words = [kernel.compiled.address, 0, tasks, *(array.ctypes.data for array in arrays)]
            table = np.zeros((tasks, 2, CALL_WORDS), np.int64)
            table[:, 0, : len(words)] = words
            table[:, 0, 1] = np.arange(tasks)
            return table

        edges, self._counts = np.empty(tasks * (tasks + 1), np.int64), np.empty(tasks, np.int64)
        keys, scratch = np.empty(self.capacity, np.int64), np.empty((5, self.capacity), np.int32)
        positions, bags, *grouped = scratch
        self._origins = np.empty((self.capacity, 2), np.int32)
        results = self._keys, self._origins, self._starts, self.numbers
        self._rounds = [
            calls(partitioning.sort_range, self._batch, edges, keys, positions, bags),
            calls(partitioning.group_partition, edges, keys, bags, *grouped, self._bags, self._counts),
            calls(partitioning.join_partitions, edges, self._counts, keys, *scratch, *results),
        ]
        self._kept_alive = edges, keys, scratch
        self._task_starts = np.arange(tasks + 1)
        self._tasks = tasks
