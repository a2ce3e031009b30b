"""FBGEMM, TorchRec and DeepCTR-Torch as contenders. `make peers` installs them."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from benchmarks.deepctr import deepctr_stepper
from benchmarks.timing import Contender
from ctrforge.data.batch import Batch


def _without_offsets(batch: Batch, sizes: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(batch.sparse[0].values.reshape(len(batch), -1) - np.cumsum([0, *sizes[:-1]]))


class FusedTables(nn.Module):
    """FBGEMM's, with AdaGrad, as it has no Adam on a CPU. Its widths are multiples of four."""

    def __init__(self, sizes: Sequence[int], dim: int) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables

        super().__init__()
        place = tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU
        self.dim, self.starts = dim, torch.tensor([0, *itertools.accumulate(sizes[:-1])])
        self.tables = tables.SplitTableBatchedEmbeddingBagsCodegen(
            [(size, -(-dim // 4) * 4, *place) for size in sizes],
            optimizer=tables.OptimType.EXACT_ROWWISE_ADAGRAD,
        )

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        pooled = self.tables((keys - self.starts).T.flatten(), torch.arange(keys.numel() + 1))
        return pooled.view(*keys.shape, -1)[:, :, : self.dim]


def torchrec_dlrm(sizes: Sequence[int], batches: Sequence[Batch]) -> Contender:
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.models.dlrm import DLRM
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    names, cpu = [f"c{n}" for n in range(len(sizes))], torch.device("cpu")
    configs = [
        EmbeddingBagConfig(name=name, embedding_dim=16, num_embeddings=size, feature_names=[name])
        for name, size in zip(names, sizes, strict=True)
    ]
    model = DLRM(
        EmbeddingBagCollection(configs, device=torch.device("meta")),
        13,
        [512, 256, 64, 16],
        [512, 256, 1],
        cpu,
    )
    model = fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": 0.001}, cpu)
    optimizer = torch.optim.SGD([*model.dense_arch.parameters(), *model.over_arch.parameters()], 0.001)

    def prepared(batch: Batch) -> tuple:
        keys = _without_offsets(batch, sizes).T.flatten()
        jagged = KeyedJaggedTensor.from_offsets_sync(names, keys, torch.arange(len(keys) + 1))
        return torch.from_numpy(batch.labels), torch.from_numpy(batch.dense), jagged

    stream = itertools.cycle(list(map(prepared, batches)))

    def run(steps: int) -> None:
        for labels, *features in itertools.islice(stream, steps):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(*features), labels).backward()
            optimizer.step()

    return run


def deepctr_deepfm(sizes: Sequence[int], batches: Sequence[Batch]) -> Contender:
    rows = [
        torch.cat([_without_offsets(b, sizes).float(), torch.from_numpy(b.dense)], dim=1) for b in batches
    ]
    step = deepctr_stepper(sizes)[1]
    stream = itertools.cycle(zip(rows, (torch.from_numpy(batch.labels) for batch in batches), strict=True))
    return lambda steps: [step(*pair) for pair in itertools.islice(stream, steps)]
