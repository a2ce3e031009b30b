"""`Predictor` and `ctrforge serve` against onnxruntime, FastAPI, MLServer and KServe, on the Criteo DeepFM.

python -m benchmarks.serving [--criteo FOLDER] [--peers FOLDER]

`make serving-peers` makes the peers' environments. Each server has one core, and its clients another.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import runpy
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.serving_workload import criteo_models
from benchmarks.timing import spread, verdict
from ctrforge.data import criteo
from inference import Predictor, export
from tests.support.serving import wait_for

ROOT = Path(__file__).parents[1]
PEERS = {"fastapi": "/predict", "mlserver": "/v2/models/model/infer", "kserve": "/v1/models/model:predict"}
CONTEXT = [*criteo.CONTINUOUS[::2], *criteo.CATEGORICAL[::2]]
MAX_P99 = 0.010
# Each contender takes turns among this many different batches.
BATCHES = 48
_CLIENT_COUNTS = (1, 2, 4, 6, 8, 16, 32, 64, 128)

# Runs for a moment, and returns the CPU seconds that one call took.
Timer = Callable[[], float]


def http_request(path: str, content: dict) -> bytes:
    body = json.dumps(content).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def load(port: int, requests: Sequence[bytes], clients: int, seconds: float) -> tuple[list[float], bytes]:
    """Each client sends a request when its last has a reply. Returns the latencies and one reply."""
    turns = itertools.cycle(requests)
    latencies: list[float] = []
    body = b""
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        end = time.perf_counter() + seconds
        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, [time.perf_counter(), b""])
            connection.sendall(next(turns))
        while selector.get_map():
            for key, _ in selector.select():
                key.data[1] += (received := key.fileobj.recv(1 << 20))
                if not received:
                    raise ConnectionError("the server closed a connection")
                head, _, body = key.data[1].partition(b"\r\n\r\n")
                if (length := re.search(rb"(?i)content-length: (\d+)", head)) and len(body) >= int(length[1]):
                    if not head.startswith(b"HTTP/1.1 200"):
                        raise ConnectionError(key.data[1][:500])
                    latencies.append((now := time.perf_counter()) - key.data[0])
                    if now < end:
                        key.data[:] = now, b""
                        key.fileobj.sendall(next(turns))
                    else:
                        selector.unregister(key.fileobj)
    return latencies, body


@contextlib.contextmanager
def started(
    command: Callable[[int], list[Any]], core: int, probe: bytes
) -> Iterator[tuple[int, int, list[float]]]:
    """Runs a server on one core. Yields its process id, its port, and its scores for `probe`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def reply() -> dict | None:
        with contextlib.suppress(ConnectionError):
            return json.loads(load(port, [probe], 1, 0)[1])
        return None

    words = ["taskset", "--cpu-list", core, *command(port)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(list(map(str, words)), cwd=folder, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            content = wait_for(reply)
            yield process.pid, port, content.get("predictions") or content["outputs"][0]["data"]
        finally:
            process.terminate()


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process and its children, in user and in system mode."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return time.clock_gettime(~pid << 3 | 2) + sum(cpu_seconds(int(child)) for child in children)


def in_process(function: Callable[[Any], Any], batches: Sequence[Any], repeats: int, pid: int) -> Timer:
    """Runs on the core of the idle server `pid`, because a shared machine's cores differ in speed."""

    def run() -> float:
        own = os.sched_getaffinity(0)
        os.sched_setaffinity(0, os.sched_getaffinity(pid))
        started = time.process_time()
        for batch in [*batches] * repeats:
            function(batch)
        spent = time.process_time() - started
        os.sched_setaffinity(0, own)
        return spent / (len(batches) * repeats)

    return run


def over_http(pid: int, port: int, requests: Sequence[bytes]) -> Timer:
    def run() -> float:
        started = cpu_seconds(pid)
        count = len(load(port, requests, 1, 0.25)[0])
        return (cpu_seconds(pid) - started) / count

    return run


def best_rate(port: int, requests: Sequence[bytes]) -> tuple[float, str]:
    """The most requests a second at which the 99th percentile of latency is within the limit, and how."""
    best = 0.0, ""
    load(port, requests, 1, 0.5)
    for clients in _CLIENT_COUNTS:
        runs = [load(port, requests, clients, 1)[0] for _ in range(3)]
        rate = statistics.median(map(len, runs))
        p99 = statistics.median(float(np.quantile(run, 0.99)) for run in runs)
        if p99 > MAX_P99:
            return best if best[0] else (rate, f"even one client has a p99 of {1e3 * p99:.1f} ms")
        best = max(best, (rate, f"{clients} clients, p99 {1e3 * p99:.1f} ms"))
    return best


def content_for(server: str, rows: list[dict]) -> dict:
    if server != "mlserver":
        return {"instances": rows}
    types = {name: "BYTES" if name in criteo.CATEGORICAL else "FP64" for name in rows[0]}
    tensors = (
        {"name": name, "shape": [len(rows)], "datatype": kind, "data": [row[name] for row in rows]}
        for name, kind in types.items()
    )
    return {"inputs": list(tensors)}


def with_context(rows: list[dict]) -> dict:
    others = [{name: value for name, value in row.items() if name not in CONTEXT} for row in rows]
    return {"instances": others, "parameters": {"context": {name: rows[0][name] for name in CONTEXT}}}


def compare_cpu_times(model: Path, batches: dict[int, list], pid: int, port: int, rounds: int) -> list[bool]:
    example = runpy.run_path(str(ROOT / "examples/score_onnx.py"))
    exported = example["Model"](str(model.with_suffix(".onnx")))
    options = example["onnxruntime"].SessionOptions()
    options.intra_op_num_threads = 1
    session = example["onnxruntime"].InferenceSession(model.with_suffix(".onnx"), options)
    predictor = Predictor(model)
    timers = {}
    for size, repeats in ((1, 60), (100, 4)):
        ready = [
            {
                each["name"]: np.ascontiguousarray(exported.make_input(each, rows))
                for each in exported.export["inputs"]
            }
            for rows in batches[size]
        ]
        timers[f"onnxruntime, {size}"] = in_process(
            lambda inputs: session.run(["score"], inputs), ready, repeats, pid
        )
        timers[f"Predictor, {size}"] = in_process(predictor.score, batches[size], repeats, pid)
        timers[f"HTTP, {size}"] = over_http(
            pid, port, [http_request("/predict", {"instances": b}) for b in batches[size]]
        )
    timers["HTTP, 100 with context"] = over_http(
        pid, port, [http_request("/predict", with_context(b)) for b in batches[100]]
    )
    runs = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)][1:]
    times = {name: [run[name] for run in runs] for name in timers}
    for name, values in times.items():
        print(f"{name:<24} {1e3 * statistics.median(values):.3f} ms of CPU")
    met = []
    for ours, base, limit in (
        ("Predictor, 1", "onnxruntime, 1", 3),
        ("Predictor, 100", "onnxruntime, 100", 1.5),
        ("HTTP, 100", "onnxruntime, 100", 2),
        ("HTTP, 100 with context", "HTTP, 100", 0.75),
    ):
        ratio, text = spread(times[ours], times[base])
        print(f"{ours} over {base}: {text}")
        met.append(verdict(f"at most {limit}", ratio <= limit))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--criteo", type=Path, help="folder with train.tsv.gz and valid.tsv.gz (default: synthetic)"
    )
    parser.add_argument(
        "--peers", type=Path, default=ROOT / ".venv-serving", help="folder of the peers' environments"
    )
    parser.add_argument("--rounds", type=int, default=31)
    given = parser.parse_args()
    server_core, client_core, *_ = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as work:
        (model,), rows = criteo_models(given.criteo, Path(work))
        onnx = export(model_dir=model, output=model.with_suffix(".onnx"))["output"]
        batches = {size: [rows[n * size : (n + 1) * size] for n in range(BATCHES)] for size in (1, 100)}
        os.sched_setaffinity(0, {client_core})
        commands: dict[str, Callable[[int], list[Any]]] = {
            "ctrforge": lambda port: [
                sys.executable,
                "-m",
                "ctrforge",
                "serve",
                "--model_dir",
                model,
                "--workers",
                1,
                "--port",
                port,
            ]
        }
        for peer in PEERS:
            if (python := given.peers.absolute() / peer / "bin/python").exists():
                commands[peer] = lambda port, p=peer, python=python: [
                    python,
                    ROOT / "benchmarks/serving_peers.py",
                    p,
                    onnx,
                    port,
                ]
        expected = Predictor(model).score(batches[100][0])
        rates: dict[int, dict[str, float]] = {1: {}, 100: {}}
        for server, command in commands.items():
            path = PEERS.get(server, "/predict")
            requests = {
                size: [http_request(path, content_for(server, b)) for b in batches[size]] for size in rates
            }
            with started(command, server_core, requests[100][0]) as (pid, port, scores):
                np.testing.assert_allclose(scores, expected, atol=1e-5)
                if server == "ctrforge":
                    met = compare_cpu_times(model, batches, pid, port, given.rounds)
                for size in rates:
                    rates[size][server], how = best_rate(port, requests[size])
                    print(
                        f"{server:<9} {size:>3} rows: {rates[size][server]:,.0f} requests a second ({how})",
                        flush=True,
                    )
    for size, by_server in rates.items():
        ours = by_server.pop("ctrforge")
        if len(by_server) == len(PEERS):
            print(f"{size} rows: {ours / max(by_server.values()):.1f} times the best peer")
        met.append(
            verdict(
                "twice the best of all three peers",
                len(by_server) == len(PEERS) and ours >= 2 * max(by_server.values()),
            )
        )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
