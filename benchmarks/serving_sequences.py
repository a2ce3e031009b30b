"""`Predictor` against onnxruntime on DIN and BST, for requests of one history and many items.

python -m benchmarks.serving_sequences [--rounds N]
"""

import argparse
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.timing import Contender, interleave, spread, verdict
from inference import Predictor, export
from preprocess import preprocess
from trainer import train

EXAMPLE = Path(__file__).parents[1] / "examples/score_onnx.py"
HISTORY_LENGTH = 50
ITEMS_IN_REQUEST = 100
REQUESTS = 8
_ITEMS = [f"item{number}" for number in range(2000)]


def made_up_log(count: int) -> pa.Table:
    random = np.random.default_rng(0)
    return pa.table(
        {
            "user": random.integers(500, size=count),
            "history": random.choice(_ITEMS, (count, HISTORY_LENGTH)).tolist(),
            "item": random.choice(_ITEMS, count),
            "click": random.integers(2, size=count),
        }
    )


def cycling(function: Callable[[Any], Any], requests: Sequence[Any]) -> Contender:
    return lambda steps: [function(requests[step % len(requests)]) for step in range(steps)]


def compare(model: Path, log: pa.Table, rounds: int) -> bool:
    """Times one model. onnxruntime gets ready tensors, and `Predictor` raw rows."""
    file = export(model_dir=model, output=model.with_suffix(".onnx"))["output"]
    example = runpy.run_path(str(EXAMPLE))
    exported = example["Model"](file)
    options = example["onnxruntime"].SessionOptions()
    options.intra_op_num_threads = 1
    session = example["onnxruntime"].InferenceSession(file, options)
    predictor = Predictor(model)

    contexts = log.select(["user", "history"])[:REQUESTS].to_pylist()
    items = log.select(["item"])[:ITEMS_IN_REQUEST].to_pylist()
    whole = [[context | item for item in items] for context in contexts]
    sources = exported.export["inputs"]
    ready = [{each["name"]: exported.make_input(each, rows).copy() for each in sources} for rows in whole]
    difference = np.abs(predictor.score(items, contexts[0]) - session.run(None, ready[0])[0][:, 0]).max()
    contenders = {
        "onnxruntime": cycling(lambda inputs: session.run(None, inputs), ready),
        "Predictor, whole rows": cycling(predictor.score, whole),
        "Predictor, with context": cycling(lambda context: predictor.score(items, context), contexts),
    }
    times = interleave(contenders, rounds, REQUESTS, REQUESTS, time.thread_time)
    print(f"{model.name}: the scores differ by at most {difference:.1e}")
    for name, values in times.items():
        against = spread(values, times["onnxruntime"])[1]
        print(f"  {name:<24} {1e3 * statistics.median(values):.2f} ms of CPU, {against} of onnxruntime's")
    ratio = spread(times["Predictor, with context"], times["onnxruntime"])[0]
    return verdict("the same scores, in at most twice the time", difference < 1e-5 and ratio <= 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    log = made_up_log(2048)
    met = []
    with tempfile.TemporaryDirectory() as folder:
        roles = {"label": "click", "categorical": ["user", "item"], "sequence": "history:item"}
        data = preprocess(train=log, valid=log[:256], output=f"{folder}/data", **roles)
        settings = {"train_data": data["train"], "valid_data": data["valid"], "kernels": "reference"}
        for name in ("din", "bst"):
            train(**settings, model=name, model_dir=f"{folder}/{name}", max_iter=8, per_gpu_batch_size=256)
            met.append(compare(Path(folder, name), log, rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
