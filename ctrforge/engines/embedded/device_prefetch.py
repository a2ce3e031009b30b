"""Copies the next batch to the GPU while the GPU works on the current one."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import torch

from ctrforge.data.batch import Batch
from ctrforge.runtime.prefetch import prefetched


def prefetch_to_device(
    batches: Generator[Batch, None, None], stage: Callable[[Batch], Any], device: torch.device
) -> Generator[Any, None, None]:
    """Yields `stage(batch)` for each batch. For a GPU, a thread stages ahead on a CUDA stream of its own."""
    with closing(batches):
        if device.type != "cuda":
            yield from map(stage, batches)
            return
        side = torch.cuda.Stream(device)

        def copies() -> Iterator[tuple[Any, Any]]:
            for batch in batches:
                with torch.cuda.device(device), torch.cuda.stream(side):
                    inputs = stage(batch)
                yield inputs, side.record_event()

        with closing(prefetched(copies())) as ready:
            for inputs, copied in ready:
                main = torch.cuda.current_stream(device)
                main.wait_event(copied)
                for tensor in inputs.tensors():  # or the side stream could reuse its memory too soon
                    tensor.record_stream(main)
                yield inputs
