"""Checks the Triton path against the reference on a GPU, then times both beside plain PyTorch and the floor.

python -m benchmarks.gpu [--rehearse]
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from benchmarks.plain import DLRM, DeepFM, plain_trainer
from benchmarks.timing import Contender, floor, interleave, spread
from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge.data.dataset import DATASET_FORMAT, Dataset
from ctrforge.data.generator import power_law_ranks
from ctrforge.data.reader import Reader
from ctrforge.data.schema import Schema, Slot
from ctrforge.data.writer import write_dataset
from ctrforge.engines.embedded.engine import EmbeddedEngine
from ctrforge.engines.interface import PrecisionName, TrainConfig
from ctrforge.graph import Inputs, Tensor, embedding, flatten, mlp
from ctrforge.graph.declare import Declaration, declare
from ctrforge.io.staging import replacing
from ctrforge.models import deepfm, dlrm
from ctrforge.optimizer import KIND_NAMES, Optimizer, Schedule
from ctrforge.store.weights import ModelFiles, Weights

CASES = {"DeepFM, Adam": (deepfm, DeepFM, Optimizer("adam")), "DLRM, SGD": (dlrm, DLRM, Optimizer("sgd"))}
TARGET, TOLERANCE = 3.0, 0.01
PLAIN, FLOOR, TUNED = "plain PyTorch", "the floor", "triton, fp32"


def trained(
    kernels: str, declared: Declaration, training: TrainConfig, device: torch.device, steps: int
) -> list[np.ndarray]:
    """The losses with that of validation, the dense weights, and the rows."""
    learner = EmbeddedEngine(device, kernels).start(declared.graph, declared.schema, training)
    with contextlib.closing(learner), tempfile.TemporaryDirectory() as folder:
        losses = [*learner.train(steps), learner.validate()["logloss"]]
        learner.save(Path(folder), ModelFiles("model"))
        weights = Weights.read(Path(folder).joinpath, ModelFiles("model"), declared.graph)
    (rows,) = weights.tables
    return [np.array(losses), weights.dense, rows.vectors[rows.keys.argsort()]]


def pooled(x: Inputs) -> Tensor:
    return mlp(flatten(embedding(x.sparse, 70, combiner="mean")), [16, 1], dropout=0.2)


def agrees(name: str, declared: Declaration, training: TrainConfig, device: torch.device, steps: int) -> bool:
    """Dense weights and rows are each held to a share of how far they have moved."""
    # Adam moves a weight by the whole rate whatever its gradient, so a tiny one's rounding would decide.
    optimizer = replace(training.optimizer, epsilon=1e-4)
    training = replace(
        training, optimizer=optimizer, schedule=Schedule(0.003 if optimizer.kind.startswith("ada") else 0.05)
    )
    ours, theirs = (
        trained(kernels, declared, training, device, steps) for kernels in ("triton", "reference")
    )
    still = trained("reference", declared, replace(training, schedule=Schedule(0)), device, steps)
    shares = [
        np.linalg.norm(a - b) / np.linalg.norm(b - c) if a.shape == b.shape else np.inf
        for a, b, c in zip(ours, theirs, still, strict=True)
    ]
    is_close = all(share <= TOLERANCE for share in shares)
    verdict = "ok" if is_close else "FAILED"
    print(f"{name}: after {steps} steps the paths differ by {max(shares):.1e} of their movement: {verdict}")
    return is_close


def lists_agree(folder: Path, device: torch.device, batch: int, steps: int) -> bool:
    random, schema = np.random.default_rng(0), Schema(("label",), (), ((Slot("tags", 20 * batch, True, 4),),))
    tags = [power_law_ranks(random, 20 * batch, length) for length in random.integers(5, size=batch * steps)]
    rows = pa.table({"tags": tags, "label": np.arange(len(tags)) % 2})
    with replacing(folder, DATASET_FORMAT) as staging:
        staging.commit(write_dataset(staging, [rows], schema, None))
    data, declared = Dataset.open(folder), declare(pooled, schema)
    trainings = [TrainConfig(data, data, batch, Optimizer(kind), max_eval_batches=4) for kind in KIND_NAMES]
    cases = {each.optimizer.kind: each for each in trainings}
    regularized = Optimizer(embedding_l2=0.003, weight_decay=0.01, ema_decay=0.9)
    cases["adam, regularized"] = replace(cases["adam"], optimizer=regularized)
    return all(agrees(f"lists, {name}", declared, each, device, steps) for name, each in cases.items())


def waiting(run: Contender, device: torch.device) -> Contender:
    def run_and_wait(steps: int) -> None:
        run(steps)
        if device.type == "cuda":
            torch.cuda.synchronize()

    return run_and_wait


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="tiny sizes in Triton's interpreter; no GPU needed"
    )
    is_rehearsal = parser.parse_args().rehearse
    if is_rehearsal:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. --rehearse tries the command without one.")
    device = torch.device("cpu" if is_rehearsal else "cuda:0")
    slots, rows, batch, turn, rounds = (
        ((9,) * 26, 64, 4, 1, 1) if is_rehearsal else (SMALL_SLOTS, 1 << 21, 2048, 256, 7)
    )
    paths: list[tuple[str, PrecisionName]] = [("reference", "fp32"), ("triton", "fp32"), ("triton", "bf16")]
    paths += [] if is_rehearsal else [("triton", "tf32")]
    print("a rehearsal, whose times mean nothing" if is_rehearsal else torch.cuda.get_device_name(device))

    passed = True
    with tempfile.TemporaryDirectory() as folder:
        if not lists_agree(Path(folder, "lists"), device, batch, 3 if is_rehearsal else 20):
            return 1
        data = power_law_dataset(Path(folder, "clicks"), slots, rows)
        for name, (model, plain, optimizer) in CASES.items():
            declared = declare(model, data.schema())
            training = TrainConfig(data, data, batch, optimizer, max_eval_batches=4, workers=8)
            if not agrees(name, declared, training, device, 2 if is_rehearsal else 20):
                return 1
            with contextlib.ExitStack() as stack:
                batches = list(itertools.islice(Reader(data, declared.schema).once(batch), 256))
                contenders = {
                    FLOOR: floor(declared.graph, batch, device),
                    PLAIN: plain_trainer(
                        plain, declared.graph, sum(slots), optimizer.kind == "adam", batches, device
                    ),
                }
                for kernels, precision in paths:
                    chosen = replace(training, precision=precision)
                    learner = EmbeddedEngine(device, kernels).start(declared.graph, declared.schema, chosen)
                    contenders[f"{kernels}, {precision}"] = stack.enter_context(
                        contextlib.closing(learner)
                    ).train
                # A turn is long enough to include its own reading.
                timed = {label: waiting(run, device) for label, run in contenders.items()}
                times = interleave(timed, rounds, turn, turn)
            print(f"{f'batch {batch}':18}{'ms a step':>10}  {'speed against plain':24}multiple of the floor")
            for label, ours in times.items():
                against = spread(times[PLAIN], ours)[1], spread(ours, times[FLOOR])[1]
                print(f"{label:18}{1e3 * statistics.median(ours):10.3f}  {against[0]:24}{against[1]}")
            passed &= spread(times[PLAIN], times[TUNED])[0] >= TARGET
    if not is_rehearsal:
        print(f"target ({TARGET} times plain PyTorch, both in float32): {'met' if passed else 'MISSED'}")
    return 0 if passed or is_rehearsal else 1


if __name__ == "__main__":
    sys.exit(main())
