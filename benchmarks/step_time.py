"""A training step and a scored batch, read from Parquet, beside the peers and the matrix products alone.

.venv-peers/bin/python -m benchmarks.step_time [--rounds N] [--only PART...]
"""

import argparse
import contextlib
import io
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks import libraries, plain
from benchmarks.dcn_script import dcn_model
from benchmarks.onednn import on_onednn
from benchmarks.timing import (
    BATCH,
    ROUND_STEPS,
    Contender,
    floor,
    floor_on_onednn,
    interleave,
    keep_freed_memory,
    spread,
    verdict,
)
from benchmarks.workload import LARGE_SLOTS, PAIR_SLOTS, SMALL_SLOTS, power_law_dataset
from ctrforge import models
from ctrforge.data import criteo
from ctrforge.data.dataset import Dataset
from ctrforge.data.reader import WINDOW_ROWS, Reader
from ctrforge.engines.choice import choose_engine
from ctrforge.engines.interface import TrainConfig
from ctrforge.engines.settings import EngineSettings
from ctrforge.graph.declare import declare
from ctrforge.log import log
from ctrforge.optimizer import Optimizer
from ctrforge.store.model import SavedModel
from inference import export
from trainer import train

OURS, LARGE, FLOOR, PLAIN = "ctrforge", "ctrforge, 54 M keys", "the floor", "plain PyTorch"
FLOOR_TARGET, SIZE_TARGET, SPEED_TARGET = 1.25, 1.1, 2.0
CPU = torch.device("cpu")


class Work:
    """A model on a dataset long enough for no row to be read twice, so that new keys keep arriving."""

    def __init__(
        self, folder: Path, rounds: int, model: Callable, slots: tuple[int, ...], optimizer: str = "adam"
    ) -> None:
        counts = () if slots == PAIR_SLOTS else criteo.CONTINUOUS
        folder /= str(sum(slots))
        rows = (rounds + 2) * WINDOW_ROWS
        self.data = (
            Dataset.open(folder) if folder.exists() else power_law_dataset(folder, slots, rows, counts)
        )
        self.slots, self.optimizer, self.declared = slots, optimizer, declare(model, self.data.schema())
        self.batches = list(Reader(self.data, self.declared.schema).once(BATCH, ROUND_STEPS))

    @contextlib.contextmanager
    def ours(self) -> Iterator[Contender]:
        training = TrainConfig(self.data, self.data, BATCH, Optimizer(self.optimizer))
        engine = choose_engine(EngineSettings(engine="embedded", device="cpu"))
        with contextlib.closing(engine.start(self.declared.graph, self.declared.schema, training)) as learner:
            yield learner.train

    def plain(self, kind: type[torch.nn.Module], **options: object) -> Contender:
        is_adam = self.optimizer == "adam"
        return plain.plain_trainer(
            kind, self.declared.graph, sum(self.slots), is_adam, self.batches, CPU, **options
        )

    def floors(self) -> dict[str, Contender]:
        return {"MKL": floor(self.declared.graph), "oneDNN": floor_on_onednn(self.declared.graph)}

    def deepfm_peers(self) -> dict[str, Callable[[], Contender]]:
        return {
            "FBGEMM + PyTorch": lambda: self.plain(plain.DeepFM, table=libraries.FusedTables(self.slots, 11)),
            PLAIN: lambda: self.plain(plain.DeepFM),
            "DeepCTR-Torch": lambda: libraries.deepctr_deepfm(self.slots, self.batches),
        }


def race(
    title: str, entries: dict[str, dict[str, Contender]], rounds: int, *steps: int
) -> dict[str, list[float]]:
    """Each entry runs in all its forms, and the fastest counts."""
    found = interleave(
        {(name, form): run for name in entries for form, run in entries[name].items()}, rounds, *steps
    )
    medians = {key: statistics.median(own) for key, own in found.items()}
    times = {
        name: min((found[name, form] for form in entries[name]), key=statistics.median) for name in entries
    }
    print(f"\n{title:36}{'ms':>8}  {'against ours':24}{'against the floor' if FLOOR in times else ''}")
    for name, own in times.items():
        by_floor = spread(own, times[FLOOR])[1] if FLOOR in times else ""
        forms = ", ".join(f"{1e3 * medians[name, form]:.1f} on {form}" for form in entries[name] if form)
        by_ours = spread(own, times[OURS])[1]
        print(f"  {name:34}{1e3 * statistics.median(own):8.1f}  {by_ours:24}{by_floor:24}{forms}")
    return times


def alone(contender: Contender) -> dict[str, Contender]:
    return {"": contender}


def on_both(peer: Contender) -> dict[str, Contender]:
    return {"MKL": peer, "oneDNN": on_onednn(peer)}


def near_the_floor(times: dict[str, list[float]]) -> bool:
    return verdict(f"{FLOOR_TARGET} times the floor", spread(times[OURS], times[FLOOR])[0] <= FLOOR_TARGET)


def ahead(times: dict[str, list[float]], factor: float = SPEED_TARGET) -> bool:
    least = min(
        spread(own, times[OURS])[0] for name, own in times.items() if name not in (OURS, LARGE, FLOOR)
    )
    return verdict(f"{factor:g} times the fastest peer's speed", least >= factor)


def deepfm(folder: Path, rounds: int) -> bool:
    small, large = (Work(folder, rounds, models.deepfm, slots) for slots in (SMALL_SLOTS, LARGE_SLOTS))
    peers = {name: on_both(make()) for name, make in small.deepfm_peers().items()}
    peers["torch.compile"] = on_both(small.plain(plain.DeepFM, compiles=True))
    peers["FBGEMM + torch.compile"] = on_both(
        small.plain(plain.DeepFM, table=libraries.FusedTables(SMALL_SLOTS, 11), compiles=True)
    )
    with small.ours() as ours, large.ours() as ours_large:
        times = race(
            "DeepFM, Adam, 1.2 M keys",
            {OURS: alone(ours), LARGE: alone(ours_large), FLOOR: small.floors(), **peers},
            rounds,
        )
    is_flat = spread(times[LARGE], times[OURS])[0] <= SIZE_TARGET
    return all([near_the_floor(times), ahead(times), verdict("54 M keys within 10%", is_flat)])


def large(folder: Path, rounds: int) -> bool:
    """One peer at a time, and briefly: each takes up to 10 GB."""
    work = Work(folder, rounds, models.deepfm, LARGE_SLOTS)
    with work.ours() as ours:
        ours(ROUND_STEPS)
        for name, make in work.deepfm_peers().items():
            race("DeepFM, Adam, 54 M keys", {OURS: alone(ours), name: on_both(make())}, 3, 4, 4)
    return True


def dlrm(folder: Path, rounds: int) -> bool:
    work = Work(folder, rounds, models.dlrm, SMALL_SLOTS, "sgd")
    peers = {
        "TorchRec, fused tables": on_both(libraries.torchrec_dlrm(work.slots, work.batches)),
        PLAIN: on_both(work.plain(plain.DLRM)),
    }
    with work.ours() as ours:
        return near_the_floor(race("DLRM, SGD", {OURS: alone(ours), FLOOR: work.floors(), **peers}, rounds))


def neumf(folder: Path, rounds: int) -> bool:
    work = Work(folder, rounds, models.neumf, PAIR_SLOTS)
    with work.ours() as ours:
        return ahead(
            race(
                "NeuMF, Adam",
                {OURS: alone(ours), PLAIN: on_both(work.plain(plain.NeuMF))},
                rounds,
                ROUND_STEPS,
                32,
            )
        )


def script(folder: Path, rounds: int) -> bool:
    work = Work(folder, rounds, models.dcn, SMALL_SLOTS)
    model = dcn_model(str(work.data.source / "_file_list.txt"), work.slots, BATCH)

    def fit(steps: int) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            model.fit(max_iter=steps, display=0, eval_interval=0, snapshot=0)

    contenders = {OURS: alone(fit), FLOOR: work.floors(), PLAIN: on_both(work.plain(plain.DCN))}
    return ahead(race("DCN as a HugeCTR script, Adam", contenders, rounds, ROUND_STEPS // 4))


def scoring(folder: Path, rounds: int) -> bool:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    work, model = Work(folder, rounds, models.deepfm, SMALL_SLOTS), folder / "model"
    brief = {"max_iter": 2 * ROUND_STEPS, "eval_interval": 0, "max_eval_batches": 1, "eval_batches": 1}
    train(train_data=work.data.source, valid_data=work.data.source, model_dir=model, device="cpu", **brief)
    export(model_dir=model, output=folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow our turn
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    feeds = itertools.cycle(
        [
            {
                each.name: b.dense if "float" in each.type else b.sparse[0].values.reshape(BATCH, -1)
                for each in session.get_inputs()
            }
            for b in work.batches
        ]
    )
    scorer = choose_engine(EngineSettings(device="cpu"), "score").load(SavedModel.find(model))
    with contextlib.closing(scorer.score(work.data, BATCH)) as scored:
        contenders = {
            OURS: alone(lambda count: list(itertools.islice(scored, count))),
            "onnxruntime": alone(
                lambda count: [session.run(None, feed) for feed in itertools.islice(feeds, count)]
            ),
        }
        return ahead(race("Scoring DeepFM", contenders, rounds, ROUND_STEPS, 16), 1)


def main() -> int:
    parts = {part.__name__: part for part in (deepfm, large, dlrm, neumf, script, scoring)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args()
    log.setLevel("WARNING")
    keep_freed_memory()
    print(f"batch {BATCH}, {torch.get_num_threads()} threads; the median and range of {given.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        met = [parts[name](Path(folder), given.rounds) for name in given.only]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
