"""Sends a server good and bad requests while its model is swapped and a worker is killed.

python -m benchmarks.serving_soak [--criteo FOLDER] [--requests 100000] [--swaps 20]
"""

import argparse
import http.client
import json
import os
import random
import signal
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.serving_workload import criteo_models
from benchmarks.timing import verdict
from ctrforge.io.folder import checksum
from inference import predict
from tests.support.serving import Server, serving, wait_for

CLIENTS = 8
MAX_GROWTH = 1.1


@dataclass
class Outcome:
    scored: int
    refused: int
    wrong: int
    # Requests without a reply. All were on connections of the killed worker, or else they count as wrong.
    lost: int
    connections_of_killed: int
    swaps: int
    restarts: int
    # The memory of the supervisor and its workers, after each swap and at the end.
    megabytes: list[float]


def _megabytes(server: Server) -> float:
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (server.process.pid, *server.workers))
    return sum(int(text.partition("Pss:")[2].split()[0]) for text in texts) / 1024


def _client_ports(pid: int) -> set[int]:
    """The ports of the clients whose connections a process holds."""
    sockets = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    lines = (line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:])
    return {int(line[2].split(":")[1], 16) for line in lines if f"socket:[{line[9]}]" in sockets} - {0}


def _expected_scores(models: Sequence[Path], rows: list[dict], work: Path) -> dict[str, np.ndarray]:
    """`predict`'s scores for the rows, by the version of each model."""
    expected = {}
    for model in models:
        predict(model_dir=model, data=pa.Table.from_pylist(rows), output=work / "scores.parquet")
        expected[checksum(model / "manifest.json")[:12]] = pq.read_table(work / "scores.parquet")[
            "score"
        ].to_numpy()
    return expected


def _one_request(
    connection: http.client.HTTPConnection,
    generator: random.Random,
    rows: list[dict],
    numeric: str,
    expected: dict,
) -> str:
    """Sends a random request, and returns "scored", "refused" or "wrong"."""
    chosen = generator.sample(range(len(rows)), generator.choice([1, 1, 1, 1, 2, 5, 20, 100]))
    sent = [rows[number] for number in chosen]
    kind = generator.choices(["good", "context", "bad row", "null", "cut"], [75, 10, 5, 5, 5])[0]
    parameters: dict = {"on_bad_rows": "null"} if kind == "null" else {}
    bad = generator.randrange(len(sent))
    if kind in ("bad row", "null"):
        sent[bad] = {**sent[bad], numeric: "no number"}
    if kind == "context":
        parameters["context"] = context = sent[0]
        sent = [{name: value for name, value in row.items() if value != context[name]} for row in sent]
    body = json.dumps({"instances": sent, "parameters": parameters}).encode()
    connection.request("POST", "/predict", body[:-2] if kind == "cut" else body)
    reply = connection.getresponse()
    content = json.loads(reply.read())
    if kind in ("bad row", "cut"):
        is_named = kind == "cut" or (content.get("row"), content.get("field")) == (bad, numeric)
        return "refused" if reply.status == 400 and is_named else "wrong"
    wanted = expected[reply.headers["x-model-version"]][chosen]
    if kind == "null":
        wanted[bad] = np.nan
    found = np.array(content.get("predictions", []), float)
    is_right = found.shape == wanted.shape and np.allclose(found, wanted, 0, 1e-6, equal_nan=True)
    return "scored" if is_right else "wrong"


def soak(
    models: Sequence[Path], rows: list[dict], numeric: str, work: Path, requests: int, swaps: int
) -> Outcome:
    """Runs at least `requests` requests. `numeric` names a field that can be spoilt with text."""
    expected = _expected_scores(models, rows, work)
    current = work / "current"
    current.symlink_to(models[0])
    counts = [Counter() for _ in range(CLIENTS)]
    killed_ports: set[int] = set()
    is_done = threading.Event()

    def client(number: int) -> None:
        generator = random.Random(number)
        connection = server.connect()
        while not is_done.is_set():
            if connection.sock is None:
                connection.connect()
            port = connection.sock.getsockname()[1]
            try:
                counts[number][_one_request(connection, generator, rows, numeric, expected)] += 1
            except (OSError, http.client.HTTPException):
                counts[number]["lost" if port in killed_ports else "wrong"] += 1
                connection.close()
        connection.close()

    def wait_for_requests(count: int) -> None:
        wait_for(
            lambda: (
                any(each.done() for each in clients) or sum(sum(list(c.values())) for c in counts) >= count
            ),
            3600,
        )

    flags = "--model_dir", current, "--workers", 2, "--watch", "--watch_interval", 0.05
    with serving(*flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, number) for number in range(CLIENTS)]
        megabytes = []
        try:
            for swap in range(1, swaps + 1):
                wait_for_requests(requests * swap // (swaps + 1))
                (work / "next").symlink_to(models[swap % len(models)])
                (work / "next").replace(current)
                if swap == swaps // 2:
                    victim = max(server.workers, key=lambda pid: len(_client_ports(pid)))
                    killed_ports.update(_client_ports(victim))
                    os.kill(victim, signal.SIGKILL)
                wait_for(
                    lambda swap=swap: server.log.count("now serving") == swap and len(server.workers) == 2
                )
                if swap == swaps // 2:
                    wait_for(lambda victim=victim: victim not in server.workers and len(server.workers) == 2)
                megabytes.append(_megabytes(server))
            wait_for_requests(requests)
            megabytes.append(_megabytes(server))
        finally:
            is_done.set()
        for each in clients:
            each.result()
        metrics = server.metrics()
    total = sum(counts, Counter())
    events = (int(metrics[f"ctrforge_{name}_total",]) for name in ("model_swaps", "worker_restarts"))
    return Outcome(
        *(total[name] for name in ("scored", "refused", "wrong", "lost")),
        len(killed_ports),
        *events,
        megabytes,
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--criteo", type=Path, help="folder with train.tsv.gz and valid.tsv.gz (default: synthetic)"
    )
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--swaps", type=int, default=20)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        models, rows = criteo_models(given.criteo, Path(name), count=2)
        outcome = soak(models, rows, "I1", Path(name), given.requests, given.swaps)
    print(outcome)
    quarter = max(len(outcome.megabytes) // 4, 1)
    growth = np.median(outcome.megabytes[-quarter:]) / np.median(outcome.megabytes[quarter : 2 * quarter])
    print(f"memory in the last quarter over that in the second: {growth:.3f}")
    met = [
        verdict("no wrong score or reply", not outcome.wrong),
        verdict("only the killed worker's requests are lost", outcome.lost <= outcome.connections_of_killed),
        verdict("flat memory", growth <= MAX_GROWTH),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
