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
class Rows:
    labels: np.ndarray
    dense: np.ndarray
    keys: np.ndarray  # each id plus the sizes of the slots before its own


@dataclass(frozen=True)
class SavedWeights:
    dense: np.ndarray
    keys: np.ndarray  # in ascending order
    vectors: np.ndarray

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """A key that training never saw has a vector of zeros."""
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.vectors[places] * (self.keys[places] == keys)[..., None]


def read_rows(dataset: Path, model: Path) -> Rows:
    schema = json.loads((model / "manifest.json").read_text())["schema"]
    table = pq.read_table(sorted(dataset.glob("*.parquet")))

    def matrix(names: Sequence[str]) -> np.ndarray:
        return np.column_stack([table[name].to_numpy() for name in names])

    (slots,) = schema["sparse"]
    offsets = np.cumsum([0, *(slot["size"] for slot in slots[:-1])])
    keys = matrix([slot["name"] for slot in slots]) + offsets
    return Rows(matrix(schema["labels"])[:, 0], matrix(schema["dense"]).astype(np.float64), keys)


def read_weights(model: Path, name: str) -> SavedWeights:
    """Raises ValueError if the files' sizes don't fit together."""
    keys = np.fromfile(model / f"{name}0_sparse_0.model/key", "<i8")
    vectors = np.fromfile(model / f"{name}0_sparse_0.model/emb_vector", "<f4").reshape(len(keys), -1)
    dense, order = np.fromfile(model / f"{name}_dense_0.model", "<f4"), np.argsort(keys)
    return SavedWeights(dense.astype(np.float64), keys[order], vectors[order].astype(np.float64))


class _DenseFile:
    """Hands out the dense weights in the order in which the file holds them."""

    def __init__(self, values: np.ndarray) -> None:
        self.rest = values

    def take(self, rows: int, columns: int) -> np.ndarray:
        taken, self.rest = np.split(self.rest, [rows * columns])
        return taken.reshape(rows, columns)

    def mlp(self, x: np.ndarray, widths: Sequence[int]) -> np.ndarray:
        """Linear layers with a ReLU between each and the next."""
        for position, width in enumerate(widths):
            x = np.maximum(x, 0) if position else x
            x = x @ self.take(x.shape[1], width) + self.take(1, width)
        return x


def _deepfm(dense: np.ndarray, vectors: np.ndarray, file: _DenseFile) -> np.ndarray:
    columns, dim = dense.shape[1], vectors.shape[2] - 1
    fields = np.concatenate([vectors[..., :dim], dense[..., None] * file.take(columns, dim)], axis=1)
    first_order = vectors[..., dim].sum(axis=1) + (dense @ file.take(columns, 1))[:, 0]
    second_order = _pairwise_products(fields).sum(axis=1)
    return first_order + second_order + file.mlp(fields.reshape(len(dense), -1), [400, 400, 400, 1])[:, 0]


def _dlrm(dense: np.ndarray, vectors: np.ndarray, file: _DenseFile) -> np.ndarray:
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


def scores(name: str, weights: SavedWeights, rows: Rows) -> np.ndarray:
    """Each row's chance of a click. Raises ValueError if the dense file has the wrong size."""
    file = _DenseFile(weights.dense)
    logits = LOGITS[name](rows.dense, weights.look_up(rows.keys), file)
    if len(file.rest):
        raise ValueError(f"the dense file has {len(file.rest):,} values too many")
    return np.exp(-np.logaddexp(0, -logits))


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a click outscores a row without one, with ties counted as half."""
    clicks, others = scores[labels == 1], np.sort(scores[labels == 0])
    beaten = np.searchsorted(others, clicks, "left") + np.searchsorted(others, clicks, "right")
    return float(beaten.mean() / 2 / len(others))


def log_loss(labels: np.ndarray, scores: np.ndarray) -> float:
    return float(-np.log(np.clip(np.where(labels == 1, scores, 1 - scores), 1e-15, None)).mean())
