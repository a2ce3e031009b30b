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
import torch

from benchmarks.plain import DLRM, DeepFM, plain_trainer
from benchmarks.step_time import Contender, floor, interleave, spread
from benchmarks.workload import SMALL_SLOTS, power_law_dataset
from ctrforge.data.reader import Reader
from ctrforge.engines.embedded.engine import EmbeddedEngine
from ctrforge.engines.interface import PrecisionName, Training
from ctrforge.graph.declare import Declaration, declare
from ctrforge.models import deepfm, dlrm
from ctrforge.optimizer import Optimizer, Schedule
from ctrforge.store.weights import ModelFiles, Weights

CASES = {"DeepFM, Adam": (deepfm, DeepFM, Optimizer("adam")), "DLRM, SGD": (dlrm, DLRM, Optimizer("sgd"))}
TARGET, TOLERANCE = 3.0, 1e-4
PLAIN, FLOOR, TUNED = "plain PyTorch", "the floor", "triton, fp32"


def trained(
    kernels: str, declared: Declaration, training: Training, device: torch.device, steps: int
) -> np.ndarray:
    """The losses, the validation loss and every weight, end to end."""
    learner = EmbeddedEngine(device, kernels).start(declared.graph, declared.schema, training)
    with contextlib.closing(learner), tempfile.TemporaryDirectory() as folder:
        losses = [*learner.train(steps), learner.validate()["logloss"]]
        learner.save(Path(folder), ModelFiles("model"))
        weights = Weights.read(Path(folder).joinpath, ModelFiles("model"), declared.graph)
    (rows,) = weights.tables
    return np.concatenate([losses, weights.dense, rows.vectors[rows.keys.argsort()].ravel()])


def agrees(name: str, declared: Declaration, training: Training, device: torch.device, steps: int) -> bool:
    # Adam moves a weight by the whole rate whatever its gradient, so a tiny one's rounding would decide.
    training = replace(
        training, optimizer=replace(training.optimizer, epsilon=1e-4), schedule=Schedule(0.003)
    )
    ours, theirs = (
        trained(kernels, declared, training, device, steps) for kernels in ("triton", "reference")
    )
    difference = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
    print(f"{name}: after {steps} steps, the paths' losses and weights differ by at most {difference:.1e}")
    return bool(difference <= TOLERANCE)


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
        data = power_law_dataset(Path(folder), slots, rows)
        for name, (model, plain, optimizer) in CASES.items():
            declared = declare(model, data.schema())
            training = Training(data, data, batch, optimizer, max_eval_batches=4, workers=8)
            if not agrees(name, declared, training, device, 2 if is_rehearsal else 20):
                print(f"FAILED: that is over {TOLERANCE}")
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
