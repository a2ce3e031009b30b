"""Gives every column of every buffer an address, and finds or copies the values at any addresses."""

import math

import numpy as np
import torch

from ctrforge.engines.embedded.cpu.buffers import Buffer, Gather, Operation, consecutive_runs
from ctrforge.engines.embedded.cpu.matrices import AlongAxis, Matrices, has_whole_rows
from ctrforge.graph.layers.base import Shape

# A linear layer reads the pieces of a concatenated input in place, if they are this wide on average.
_WIDE_PIECE = 32
# It multiplies repeated columns only once, if there are this many rows and columns.
_MIN_REPEATS, _MIN_REPEATED_COLUMNS = 4, 8


class AddressSpace:
    """The buffers for batches of one size, and the operations that fill them, in order.

    A tensor is represented as an array of addresses, in the shape that it has for one example. Its values are
    copied only when an operation can't read them in place.
    """

    def __init__(self, examples: int) -> None:
        self._examples = examples
        self.buffers: list[Buffer] = []
        self.operations: list[Operation] = []
        self._first_addresses = [0]
        self._buffer_by_addresses: dict[bytes, Buffer] = {}

    def new_buffer(self, width: int, needs_gradient: bool) -> Buffer:
        """Allocates a buffer, and gives its columns the next free addresses."""
        self.buffers.append(Buffer.new(self._examples, width, needs_gradient))
        self._first_addresses.append(self._first_addresses[-1] + width)
        return self.buffers[-1]

    def new_tensor(self, shape: Shape, needs_gradient: bool) -> tuple[Buffer, torch.Tensor]:
        """Allocates a buffer for a tensor, and returns it with the tensor's addresses."""
        buffer = self.new_buffer(math.prod(shape), needs_gradient)
        addresses = torch.arange(*self._first_addresses[-2:]).view(shape)
        self._buffer_by_addresses[addresses.numpy().tobytes()] = buffer
        return buffer, addresses

    def buffer(self, tensor: torch.Tensor) -> Buffer:
        """Returns one buffer with the values at these addresses: a view, or else a shared copy."""
        found = self._views(tensor, 1)
        return found[0] if found else self.whole_buffer(tensor)

    def whole_buffer(self, tensor: torch.Tensor) -> Buffer:
        """Returns a buffer with the values at these addresses, which is no view of a wider one."""
        addresses = tensor.reshape(-1).numpy()
        key = addresses.tobytes()
        if key not in self._buffer_by_addresses:
            is_broadcast = tensor.shape[-1] > 1 and tensor.stride(-1) == 0
            self.operations.append(self._repetition(tensor) if is_broadcast else self._copy(addresses))
            self._buffer_by_addresses[key] = self.operations[-1].outputs[0]
        return self._buffer_by_addresses[key]

    def pieces(self, tensor: torch.Tensor) -> tuple[Buffer | None, list[Buffer]]:
        """Returns buffers that, side by side, hold a tensor's columns.

        The first result has any leading columns that all of an example's rows repeat, and holds them once.
        """
        rows = tensor.reshape(-1, tensor.shape[-1])
        count = int((rows == rows[0]).all(0).cumprod(0).sum())
        repeated = None
        if len(rows) >= _MIN_REPEATS and _MIN_REPEATED_COLUMNS <= count < rows.shape[1]:
            repeated, tensor = self.buffer(rows[0, :count]), rows[:, count:]
        return repeated, self._views(tensor, tensor.numel() // _WIDE_PIECE) or [self.buffer(tensor)]

    def matrices(self, tensor: torch.Tensor) -> Matrices:
        """Returns a tensor as matrices, which are read in place if they fill a range of columns evenly."""
        first, size = int(tensor.min()), tensor.numel()
        index, last_index = self._buffer_indices(np.array([first, first + size - 1]))
        origin = tensor[(0,) * tensor.ndim]
        strides = [
            int(tensor[tuple(int(n == axis) for n in range(tensor.ndim))] - origin) if length > 1 else 1
            for axis, length in enumerate(tensor.shape)
        ]
        is_range = torch.equal(tensor.reshape(-1).sort().values, torch.arange(first, first + size))
        reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
        if is_range and index == last_index and min(strides) > 0 and reach == size - 1:
            positions = torch.arange(size).as_strided(tensor.shape, strides)
            if torch.equal(positions + first, tensor) and (
                has_whole_rows(positions) or has_whole_rows(positions.mT)
            ):
                return Matrices(
                    self.buffers[index].columns(first - self._first_addresses[index], size), positions
                )
        return Matrices.of(self.buffer(tensor), tuple(tensor.shape))

    def _repetition(self, tensor: torch.Tensor) -> Operation:
        """Returns an operation that fills a new buffer with a tensor whose last axis is broadcast."""
        source = self.buffer(tensor[..., :1])
        output = self.new_buffer(tensor.numel(), source.needs_gradient)
        return AlongAxis(source, output, (source.width, tensor.shape[-1], 1))

    def _copy(self, addresses: np.ndarray) -> Operation:
        """Returns an operation that copies the values at any addresses into a new buffer."""
        buffer_indices = self._buffer_indices(addresses)
        sources = []
        for index in np.unique(buffer_indices):
            targets = np.flatnonzero(buffer_indices == index)
            sources.append((self.buffers[index], addresses[targets] - self._first_addresses[index], targets))
        needs_gradient = any(buffer.needs_gradient for buffer, _, _ in sources)
        return Gather(sources, self.new_buffer(len(addresses), needs_gradient))

    def _views(self, tensor: torch.Tensor, max_views: int) -> list[Buffer]:
        """Returns at most `max_views` views of existing buffers that make up a tensor, or else an empty list.

        A tensor with several rows per example has views only if it is a whole buffer.
        """
        addresses = tensor.reshape(-1).numpy()
        if addresses.tobytes() in self._buffer_by_addresses:
            return [self._buffer_by_addresses[addresses.tobytes()]]
        buffer_indices = self._buffer_indices(addresses)
        # Adding the buffer's index breaks a run where one buffer ends and the next begins.
        runs = consecutive_runs(addresses + buffer_indices)
        if len(runs) > max_views or len(addresses) != tensor.shape[-1]:
            return []
        return [
            self.buffers[buffer_indices[n]].columns(
                addresses[n] - self._first_addresses[buffer_indices[n]], length
            )
            for n, length in runs
        ]

    def _buffer_indices(self, addresses: np.ndarray) -> np.ndarray:
        """Returns the index of the buffer that each address lies in."""
        return np.searchsorted(self._first_addresses, addresses, "right") - 1
