"""HugeCTR's binary files packed field by field, and the start of a script that reads them."""

import struct
from pathlib import Path

import numpy as np

from ctrforge.compat import api as hugectr
from tests.support.scripts import layer

TRAIN, EVALUATE = hugectr.Tensor_t.Train, hugectr.Tensor_t.Evaluate
SGD = hugectr.CreateOptimizer(hugectr.Optimizer_t.SGD)


def norm_bytes(rows, checksums=True, key="I"):
    """Each row is a label, its dense values, and a list of keys for each slot."""
    records = [struct.pack("<8q", checksums, len(rows), 1, len(rows[0][1]), len(rows[0][2]), 0, 0, 0)]
    for label, dense, slots in rows:
        records.append(struct.pack(f"<{1 + len(dense)}f", label, *dense))
        records[-1] += b"".join(struct.pack(f"<i{len(keys)}{key}", len(keys), *keys) for keys in slots)
    if checksums:
        records = [struct.pack("<i", len(record)) + record + bytes([sum(record) % 256]) for record in records]
    return b"".join(records)


def write_norm(*contents):
    names = [f"part{number}.data" for number in range(len(contents))]
    for name, content in zip(names, contents, strict=True):
        Path(name).write_bytes(content)
    Path("data").write_text("\n".join([str(len(names)), *names]))


def write_raw(layout, rows):
    Path("data").write_bytes(b"".join(struct.pack("<" + layout, *row) for row in rows))


def async_param(shuffle=False, **more):
    return {"async_param": hugectr.AsyncParam(1, 2, shuffle=shuffle, **more)}


def started(kind, inputs, reader=None, optimizer=SGD, dense_dim=2, source="data", **solver):
    """A model with an Input. `inputs` maps each sparse input's name to its slots' most keys."""
    settings = {"seed": 1, "lr": 0.1, "batchsize": 2, "batchsize_eval": 2, "max_eval_batches": 1}
    solver = hugectr.CreateSolver(**{**settings, "use_embedding_collection": True, **solver})
    reader = hugectr.DataReaderParams(
        getattr(hugectr.DataReaderType_t, kind), [source], eval_source=source, **(reader or {})
    )
    model = hugectr.Model(solver, reader, optimizer)
    sparse = [hugectr.DataReaderSparseParam(name, nnz, False, len(nnz)) for name, nnz in inputs.items()]
    model.add(hugectr.Input(1, "label", dense_dim, "dense", sparse))
    return model


def finished(model, widths):
    """Compiles a model with one linear layer over the dense values and the named tensors."""
    for name, width in widths.items():
        model.add(layer("Reshape", [name], f"flat_{name}", leading_dim=width))
    model.add(layer("Concat", [*(f"flat_{name}" for name in widths), "dense"], "joined"))
    model.add(layer("InnerProduct", ["joined"], "logit", num_output=1))
    model.add(layer("BinaryCrossEntropyLoss", ["logit", "label"], "loss"))
    model.compile()
    return model


def saved_table(folder):
    keys = np.fromfile(f"{folder}/key", "<i8").tolist()
    return dict(zip(keys, np.fromfile(f"{folder}/emb_vector", "<f4").reshape(len(keys), -1), strict=True))
