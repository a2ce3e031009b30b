"""DeepFM's and DLRM's scores, computed in numpy from a saved model's binary files.

This module checks the engines, so it must import nothing from ctrforge. It follows the papers' formulae
with the models' default sizes, and the file layout in docs/formats.md.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


@dataclass(frozen=True)
class DatasetArrays:
    """A dataset's labels, continuous columns and embedding keys, as arrays."""

    labels: np.ndarray
    dense: np.ndarray
    keys: np.ndarray  # each id plus the sizes of the slots before its own


@dataclass(frozen=True)
class SavedWeights:
    """A saved model's dense weights, and its embedding table's keys and vectors."""

    dense: np.ndarray
    keys: np.ndarray  # in ascending order
    vectors: np.ndarray

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """Returns the embedding vector of each key.

        A key that training never saw has a vector of zeros.
        """
        positions = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.vectors[positions] * (self.keys[positions] == keys)[..., None]


def read_rows(dataset: Path, model: Path) -> DatasetArrays:
    """Reads the columns of a dataset that a saved model takes."""
    schema = json.loads((model / "manifest.json").read_text())["schema"]
    table = pq.read_table(sorted(dataset.glob("*.parquet")))

    def matrix(names: Sequence[str]) -> np.ndarray:
        return np.column_stack([table[name].to_numpy() for name in names])

    (slots,) = schema["sparse"]
    offsets = np.cumsum([0, *(slot["size"] for slot in slots[:-1])])
    keys = matrix([slot["name"] for slot in slots]) + offsets
    return DatasetArrays(matrix(schema["labels"])[:, 0], matrix(schema["dense"]).astype(np.float64), keys)


def read_weights(model: Path, name: str) -> SavedWeights:
    """Reads a saved model's binary weight files.

    Raises ValueError if the files' sizes don't fit together.
    """
    keys = np.fromfile(model / f"{name}0_sparse_0.model/key", "<i8")
    vectors = np.fromfile(model / f"{name}0_sparse_0.model/emb_vector", "<f4").reshape(len(keys), -1)
    dense = np.fromfile(model / f"{name}_dense_0.model", "<f4")
    order = np.argsort(keys)
    return SavedWeights(dense.astype(np.float64), keys[order], vectors[order].astype(np.float64))


class _DenseFile:
    """Reads a model's dense weights one matrix at a time, in the order of the file."""

    def __init__(self, values: np.ndarray) -> None:
        self.rest = values

    def take(self, rows: int, columns: int) -> np.ndarray:
        """Returns the next `rows` x `columns` weights as a matrix."""
        taken, self.rest = np.split(self.rest, [rows * columns])
        return taken.reshape(rows, columns)

    def mlp(self, x: np.ndarray, widths: Sequence[int]) -> np.ndarray:
        """Applies the file's next linear layers to `x`, with a ReLU between each and the next."""
        for position, width in enumerate(widths):
            x = np.maximum(x, 0) if position else x
            x = x @ self.take(x.shape[1], width) + self.take(1, width)
        return x


def _deepfm(dense: np.ndarray, vectors: np.ndarray, file: _DenseFile) -> np.ndarray:
    """DeepFM's logits: the sum of a linear term, a factorization machine and an MLP."""
    columns = dense.shape[1]
    dim = vectors.shape[2] - 1  # a vector's last element is its first-order weight
    fields = np.concatenate([vectors[..., :dim], dense[..., None] * file.take(columns, dim)], axis=1)
    first_order = vectors[..., dim].sum(axis=1) + (dense @ file.take(columns, 1))[:, 0]
    second_order = _pairwise_products(fields).sum(axis=1)
    return first_order + second_order + file.mlp(fields.reshape(len(dense), -1), [400, 400, 400, 1])[:, 0]


def _dlrm(dense: np.ndarray, vectors: np.ndarray, file: _DenseFile) -> np.ndarray:
    """DLRM's logits: a bottom MLP, pairwise dot products, and a top MLP."""
    bottom = np.maximum(file.mlp(dense, [512, 256, 64, vectors.shape[2]]), 0)
    products = _pairwise_products(np.concatenate([bottom[:, None], vectors], axis=1))
    padding = np.zeros((len(dense), 1))  # HugeCTR's Interaction layer ends with a column of zeros
    return file.mlp(np.hstack([bottom, products, padding]), [512, 256, 1])[:, 0]


def _pairwise_products(fields: np.ndarray) -> np.ndarray:
    """The dot product of each field with each earlier one."""
    later, earlier = np.tril_indices(fields.shape[1], -1)
    return (fields @ fields.transpose(0, 2, 1))[:, later, earlier]


LOGITS: dict[str, Callable[[np.ndarray, np.ndarray, _DenseFile], np.ndarray]] = {
    "deepfm": _deepfm,
    "dlrm": _dlrm,
}


def scores(name: str, weights: SavedWeights, rows: DatasetArrays) -> np.ndarray:
    """Each row's probability of a click under the named model.

    Raises ValueError if the dense file has the wrong size.
    """
    file = _DenseFile(weights.dense)
    logits = LOGITS[name](rows.dense, weights.look_up(rows.keys), file)
    if len(file.rest):
        raise ValueError(f"the dense file has {len(file.rest):,} values too many")
    return np.exp(-np.logaddexp(0, -logits))


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The area under the ROC curve: the chance that a positive outscores a negative, ties counting half."""
    positives = scores[labels == 1]
    negatives = np.sort(scores[labels == 0])
    beaten = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / 2 / len(negatives))


def log_loss(labels: np.ndarray, scores: np.ndarray) -> float:
    """The mean binary cross-entropy of the scores."""
    return float(-np.log(np.clip(np.where(labels == 1, scores, 1 - scores), 1e-15, None)).mean())
