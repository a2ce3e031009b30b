"""Kernels that deduplicate a batch's keys and group their bags on many threads, in three rounds of tasks.

Each of `tasks` tasks owns a range of the bags, and a partition of the keys by their hash. `batch` holds the
addresses of the keys and of the bags' offsets, and the count of bags. `edges[r * (tasks + 1) + p]` is where
the keys of range `r` and partition `p` begin in the sorted arrays. A parameter of type `int` that names an
array is the address of int32 values.
"""

import numpy as np

from ctrforge.jit.decorators import Integers, Native, inline
from ctrforge.jit.intrinsics import pointer_at

# Odd multipliers with well-mixed bits. They differ, or a partition's keys would crowd into few buckets.
_PARTITION_HASH, _BUCKET_HASH = 0x5851F42D4C957F2D, 0x61C8864680B583EB


@inline
def _hash(key: int, multiplier: int, size: int) -> int:
    """Returns a number below `size` that depends on all of a key's bits."""
    bits = np.uint64(key) * np.uint64(multiplier) >> np.uint64(32)
    return int(np.int64(bits * np.uint64(size) >> np.uint64(32)))


@inline
def _keys_before(edges: Integers, tasks: int, partition: int) -> int:
    """Returns how many of the batch's keys lie in the partitions before this one."""
    total = 0
    for row in range(0, tasks * (tasks + 1), tasks + 1):
        total += edges[row + partition] - edges[row]
    return total


@Native
def sort_range(
    task: int, tasks: int, batch: Integers, edges: Integers, sorted_keys: Integers, positions: int, bags: int
) -> None:
    """Sorts one range's keys by partition, with each key's position in the batch and its bag."""
    keys, offsets = pointer_at(batch[0], np.int64), pointer_at(batch[1], np.int64)
    sorted_positions, sorted_bags = pointer_at(positions, np.int32), pointer_at(bags, np.int32)
    first_bag, last_bag = batch[2] * task // tasks, batch[2] * (task + 1) // tasks
    cursors = np.zeros(tasks + 1, np.int64)
    cursors[0] = offsets[first_bag]
    for i in range(offsets[first_bag], offsets[last_bag]):
        cursors[_hash(keys[i], _PARTITION_HASH, tasks) + 1] += 1
    for partition in range(tasks + 1):
        cursors[partition] += cursors[partition - 1] if partition else 0
        edges[task * (tasks + 1) + partition] = cursors[partition]
    for bag in range(first_bag, last_bag):
        for i in range(offsets[bag], offsets[bag + 1]):
            partition = _hash(keys[i], _PARTITION_HASH, tasks)
            j = int(cursors[partition])
            cursors[partition] = j + 1
            sorted_keys[j], sorted_positions[j], sorted_bags[j] = keys[i], i, bag


@Native
def group_partition(
    task: int,
    tasks: int,
    edges: Integers,
    sorted_keys: Integers,
    sorted_bags: int,
    numbers: int,
    firsts: int,
    ends: int,
    bags: int,
    counts: Integers,
) -> None:
    """Numbers one partition's distinct keys from 0 in `numbers`, and lists each one's bags in `bags`.

    Each distinct key's first place in the sorted arrays goes to `firsts`, and the end of its bags to `ends`.
    These two and `bags` are filled from `_keys_before` on.
    """
    bag_of, number_of = pointer_at(sorted_bags, np.int32), pointer_at(numbers, np.int32)
    base = _keys_before(edges, tasks, task)
    first_of, end_of = pointer_at(firsts + 4 * base, np.int32), pointer_at(ends + 4 * base, np.int32)
    size = 2 * (_keys_before(edges, tasks, task + 1) - base) + 1
    seen = np.zeros(size, np.int32)  # a distinct key's number plus 1
    count = 0
    for row in range(task, tasks * (tasks + 1), tasks + 1):
        for j in range(edges[row], edges[row + 1]):
            bucket = _hash(sorted_keys[j], _BUCKET_HASH, size)
            while seen[bucket] and sorted_keys[first_of[seen[bucket] - 1]] != sorted_keys[j]:
                bucket = bucket + 1 if bucket + 1 < size else 0
            if not seen[bucket]:
                first_of[count], end_of[count] = j, 0
                count += 1
                seen[bucket] = count
            number_of[j] = seen[bucket] - 1
            end_of[seen[bucket] - 1] += 1
    counts[task] = count
    start = base
    for number in range(count):
        start, end_of[number] = start + end_of[number], start
    grouped = pointer_at(bags, np.int32)
    for row in range(task, tasks * (tasks + 1), tasks + 1):
        for j in range(edges[row], edges[row + 1]):
            grouped[end_of[number_of[j]]] = bag_of[j]
            end_of[number_of[j]] += 1


@Native
def join_partitions(
    task: int,
    tasks: int,
    edges: Integers,
    counts: Integers,
    sorted_keys: Integers,
    positions: int,
    sorted_bags: int,
    local_numbers: int,
    firsts: int,
    ends: int,
    distinct: Integers,
    origins: int,
    starts: int,
    numbers: int,
) -> None:
    """Numbers the distinct keys of all partitions in a row, for one partition and for one range.

    `origins` gets two values for each distinct key: its first position in the batch, and its first bag.
    """
    position_of, local_of = pointer_at(positions, np.int32), pointer_at(local_numbers, np.int32)
    base = _keys_before(edges, tasks, task)
    first_of, end_of = pointer_at(firsts + 4 * base, np.int32), pointer_at(ends + 4 * base, np.int32)
    origin_of, start_of = pointer_at(origins, np.int32), pointer_at(starts, np.int32)
    bag_of, number_of = pointer_at(sorted_bags, np.int32), pointer_at(numbers, np.int32)
    offset = 0
    for partition in range(tasks):
        row = task * (tasks + 1) + partition
        for j in range(edges[row], edges[row + 1]):
            number_of[position_of[j]] = offset + local_of[j]
        for local in range(counts[task] if partition == task else 0):
            distinct[offset + local] = sorted_keys[first_of[local]]
            origin_of[2 * (offset + local)] = position_of[first_of[local]]
            origin_of[2 * (offset + local) + 1] = bag_of[first_of[local]]
            start_of[offset + local + 1] = end_of[local]
        offset += counts[partition]
