"""The server's routes and limits, on a real process."""

# ruff: noqa: F811 (the fixtures are imported)
import asyncio
import json
import os
import socket
import struct
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from inference import predict
from inference.serving import app
from inference.serving.metrics import Counters
from inference.serving.plain_rows import decode_plain
from inference.serving.settings import ServeSettings
from tests.support.scored import ODD, shop_model, two_labels  # noqa: F401
from tests.support.serving import serving

pytestmark = pytest.mark.slow
INFER = "/v2/models/model/infer"
FIELDS = ["user", "tags", ODD, "word", "code", "age", "price", "stars"]
VERTEX_ROUTE = "/v1/endpoints/1/deployedModels/2"


def rows_and_scores(folder, output):
    """The validation rows as JSON gives them, and `predict`'s scores for them as JSON Lines."""
    frame = pd.read_csv(folder / "valid.csv")
    text = frame.to_json(orient="records", lines=True)
    (output / "rows.jsonl").write_text(text)
    predict(model_dir=folder / "model", data=output / "rows.jsonl", output=output / "scores.parquet")
    return list(map(json.loads, text.splitlines())), pd.read_parquet(output / "scores.parquet").to_numpy()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = shop_model(tmp_path_factory.mktemp("served"))
    rows, scores = rows_and_scores(folder, folder)
    routes = {"AIP_PREDICT_ROUTE": f"{VERTEX_ROUTE}:predict", "AIP_HEALTH_ROUTE": VERTEX_ROUTE}
    environment = {**os.environ, **routes, "AIP_STORAGE_URI": str(folder / "model")}
    limits = "--max_rows", 1000, "--max_request_bytes", 400_000
    with serving("--workers", 2, *limits, environment=environment) as server:
        yield server, rows, scores[:, 0]
        assert "Traceback" not in server.log


def close_to(scores):
    return pytest.approx(list(scores), abs=1e-6)


def test_served_scores_are_those_of_predict(running):
    server, rows, expected = running
    for count in (0, 1, 3, 100, 700):
        assert server.predict(rows[:count]) == close_to(expected[:count])
    sparse = [{name.upper(): value for name, value in row.items() if value is not None} for row in rows]
    assert server.predict(sparse) == close_to(expected)
    # Vertex AI's `predict` turns every number into a double.
    doubles = [{name: float(v) if type(v) is int else v for name, v in row.items()} for row in rows]
    body = b"\xef\xbb\xbf" + json.dumps({"instances": doubles}).encode()
    assert server.call(f"{VERTEX_ROUTE}:predict", body) == (200, {"predictions": close_to(expected)})


def test_rows_may_be_arrays(running):
    server, rows, expected = running
    arrays = [[row[name] for name in FIELDS] for row in rows[:9]]
    assert server.predict([*arrays, rows[9]]) == close_to(expected[:10])
    assert server.predict([list(row.values()) for row in rows[:9]], names=list(rows[0])) == close_to(
        expected[:9]
    )


def test_the_context_gives_the_fields_that_a_row_lacks(running):
    server, rows, _ = running
    context = {name: rows[0][name] for name in ("user", "tags", "age", "price")}
    others = [{name: value for name, value in row.items() if name not in context} for row in rows[:50]]
    others[7]["age"] = 99
    assert server.predict(others, context=context) == close_to(
        server.predict([context | row for row in others])
    )


def test_the_usual_request_has_a_shorter_way_with_the_same_result(running):
    server, rows, _ = running
    plain = [{name: row[name] for name in FIELDS if name != ODD} for row in rows[:20]]
    expected = server.predict([{**row, "unread": 1} for row in plain])
    assert not decode_plain(json.dumps({"instances": [{ODD: "a"}]}).encode(), FIELDS)
    context = {"user": 3, "tags": "a|b"}
    others = [{name: value for name, value in row.items() if name not in context} for row in plain]
    parameters = {"context": context}
    shared = server.predict([{**row, **context, "unread": 1} for row in plain])
    for body, scores in [
        ({"instances": plain}, expected[:20]),
        ({"instances": others, "parameters": parameters}, shared),
        ({"parameters": parameters, "instances": others}, shared),
    ]:
        assert decode_plain(json.dumps(body).encode(), FIELDS)
        assert server.call("/predict", body) == (200, {"predictions": close_to(scores)})
    escaped = json.dumps({"instances": others, "parameters": parameters}).replace(
        "parameters", "p\\u0061rameters"
    )
    assert server.call("/predict", escaped.encode()) == (200, {"predictions": close_to(shared)})
    assert server.predict(plain, context=context) == close_to(expected[:20])


def test_health_and_metadata(running):
    server, *_ = running
    status, health = server.call("/health")
    assert (status, server.call(VERTEX_ROUTE)) == (200, (200, health))
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("model", health["model_version"])
        assert not client.is_model_ready("other")
        assert not client.is_model_ready("model", "1")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        inputs = {
            each["name"]: (each["datatype"], each["shape"])
            for each in client.get_model_metadata("model")["inputs"]
        }
    assert list(inputs) == FIELDS
    assert [inputs[name] for name in ("user", "tags", "price")] == [
        ("BYTES", [-1]),
        ("BYTES", [-1, -1]),
        ("FP64", [-1]),
    ]


def tensors_of(rows):
    """The rows in the types that the metadata names. An empty text is missing, and pads a list."""
    tensors = {name: np.array([row[name] for row in rows], float) for name in ("age", "price", "stars")}
    for name in ("user", ODD, "word", "code"):
        tensors[name] = np.array(["" if row[name] is None else str(row[name]) for row in rows], object)
    return tensors | {
        "tags": np.array([[*(row["tags"] or "").split("|"), "", ""][:3] for row in rows], object)
    }


def infer(port, tensors, binary=True, **options):
    inputs = [
        triton.InferInput(name, list(t.shape), np_to_triton_dtype(t.dtype)) for name, t in tensors.items()
    ]
    for each, tensor in zip(inputs, tensors.values(), strict=True):
        each.set_data_from_numpy(
            tensor, binary_data=binary or (tensor.dtype.kind == "f" and np.isnan(tensor).any())
        )
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        outputs = None if binary else [triton.InferRequestedOutput("score", binary_data=False)]
        result = client.infer("model", inputs, outputs=outputs, request_id="seven", **options)
    assert result.get_response()["id"] == "seven"
    return result.as_numpy("score")[:, 0]


def check_v2(port, rows, expected):
    """What our server and Triton must both do."""
    tensors = tensors_of(rows)
    for binary in (True, False):
        assert list(infer(port, tensors, binary)) == close_to(expected)
    shared = {name: tensors[name][:1] for name in ("user", "tags", "age")}
    repeated = {name: tensor.repeat(len(rows), axis=0) for name, tensor in shared.items()}
    assert list(infer(port, tensors | shared)) == close_to(infer(port, tensors | repeated))
    absent = {name: tensor for name, tensor in tensors.items() if name != "price"}
    assert list(infer(port, absent)) == close_to(infer(port, absent | {"price": np.full(len(rows), np.nan)}))
    tensors["code"][5] = "x"
    with pytest.raises(
        InferenceServerException, match=r"\[400\] rows\[5\], field 'code': 'x' is not a whole"
    ):
        infer(port, tensors)
    found = infer(port, tensors, parameters={"on_bad_rows": "null"})
    assert np.isnan(found[5])
    assert list(np.delete(found, 5)) == close_to(np.delete(expected, 5))


def test_nvidias_client_scores_through_v2(running):
    server, rows, expected = running
    check_v2(server.port, rows[:300], expected[:300])
    other_types = {
        "user": np.array([[row["user"]] for row in rows[:300]], np.int32),
        "age": np.array([row["age"] for row in rows[:300]], np.float16),
        "tags": np.array([row["tags"] or "" for row in rows[:300]], object),
    }
    assert list(infer(server.port, tensors_of(rows[:300]) | other_types)) == close_to(expected[:300])


def test_v2_json_may_be_nested_have_nulls_and_come_to_the_predict_route(running):
    server, rows, expected = running
    inputs = [
        {"name": n, "shape": [40, 1], "datatype": "BYTES", "data": [[r[n]] for r in rows[:40]]}
        for n in FIELDS
    ]
    for path in (INFER, "/predict"):
        status, reply = server.call(path, {"inputs": inputs})
        assert (status, reply["outputs"][0]["shape"], reply["outputs"][0]["data"]) == (
            200,
            [40, 1],
            close_to(expected[:40]),
        )


GOOD = {"user": 1, "age": 30}
AGE = {"name": "age", "shape": [2], "datatype": "FP64", "data": [20, 30]}


def with_binary(tensor, data, length=None):
    header = json.dumps(
        {"inputs": [AGE, {**tensor, "parameters": {"binary_data_size": length or len(data)}}]}
    ).encode()
    return header + data, {"Inference-Header-Content-Length": str(len(header))}


USER = {"name": "user", "shape": [2], "datatype": "BYTES"}
BAD_REQUESTS = [
    ("/predict", b"", 400, "can't be read"),
    ("/predict", b'{"instances": [{"age": 3}', 400, "can't be read"),
    ("/predict", b'{"instances": [{"age": NaN}]}', 400, "JSON has no NaN"),
    ("/predict", b'{"instances": [{"word": "\xe9"}]}', 400, "UTF-8"),
    ("/predict", b'{"instances": [{"age": 1e999}]}', 400, "can't be read"),
    ("/predict", b'{"instances": [{"age": ' + b"9" * 5000 + b"}]}", 400, "can't be read"),
    ("/predict", [GOOD], 400, "the body is an array"),
    ("/predict", GOOD, 400, "the body has no instances"),
    ("/predict", {"instances": GOOD}, 400, "instances is an object"),
    ("/predict", {"instances": [GOOD, 7]}, 400, "instances[1]: it is a number"),
    ("/predict", {"instances": [GOOD, [1, 2]]}, 400, "instances[1]: it is an array of 2 values"),
    (
        "/predict",
        {"instances": [GOOD, {**GOOD, "price": "free"}]},
        400,
        "instances[1], field 'price': 'free' is not",
    ),
    ("/predict", {"instances": [GOOD, {"user": 1}]}, 400, "instances[1], field 'age': the value is missing"),
    (
        "/predict",
        {"instances": [{**GOOD, "stars": 1e39}]},
        400,
        "instances[0], field 'stars': 1e+39 is too large",
    ),
    (
        "/predict",
        {"instances": [{}], "parameters": {"context": {"age": "old"}}},
        400,
        "the context, field 'age'",
    ),
    ("/predict", {"instances": [], "parameters": {"contxt": {}}}, 400, "Did you mean context?"),
    ("/predict", {"instances": [], "context": {}}, 400, 'Put it into "parameters"'),
    ("/predict", {"instances": [], "parameters": []}, 400, "parameters is an array"),
    ("/predict", {"instances": [], "parameters": {"context": []}}, 400, "context is an array"),
    ("/predict", {"instances": [], "parameters": {"on_bad_rows": {}}}, 400, '"error" or "null"'),
    ("/predict", {"instances": [[]], "parameters": {"names": [[]]}}, 400, "different names"),
    ("/predict", b'{"instances": [{"x": ' + b"[" * 30 + b"]" * 30 + b"}, {}, {}]}", 400, "--max_nesting"),
    ("/predict", b"[" * 300_000, 400, "--max_nesting"),
    ("/predict", {"instances": [GOOD] * 1001}, 413, "--max_rows"),
    ("/predict", b" " * 3_000_000, 413, "--max_request_bytes"),
    (
        "/predict",
        {"instances": [{}] * 999, "parameters": {"context": {"word": "x" * 5000}}},
        413,
        "context's size",
    ),
    (
        "/predict",
        {"instances": [{"tags": "a"}, *[{}] * 500], "parameters": {"context": {"tags": [1] * 900}}},
        413,
        "context's size",
    ),
    ("/predict", (b"{}", {"Content-Encoding": "gzip"}), 415, "compressed"),
    ("/predict", None, 405, "POST"),
    ("/score", {}, 404, "/predict"),
    ("/v2/models/other/infer", {}, 404, "This one is 'model'"),
    (INFER, {"inputs": [{"name": "age"}]}, 400, "missing required field `shape`"),
    (INFER, {"inputs": []}, 400, "no inputs"),
    (INFER, {"inputs": [AGE, AGE]}, 400, "given twice"),
    (INFER, {"inputs": [{**AGE, "datatype": "FLOAT"}]}, 400, "unknown datatype"),
    (INFER, {"inputs": [{**AGE, "shape": [3]}]}, 400, "it has 2 values, and the shape [3]"),
    (INFER, {"inputs": [{**AGE, "shape": [-1]}]}, 400, "must have the shape"),
    (INFER, {"inputs": [{**AGE, "shape": [10**9, 0], "data": []}]}, 413, "--max_rows"),
    (INFER, {"inputs": [{**AGE, "data": [{}, 1]}]}, 400, "arrays or objects"),
    (INFER, {"inputs": [{**AGE, "data": [1, "old"]}]}, 400, "rows[1], field 'age': 'old' is not a number"),
    (
        INFER,
        {"inputs": [AGE, {**USER, "shape": [3], "data": [1, 2, 3]}]},
        400,
        "'age' has 2 rows, and another has 3",
    ),
    (INFER, {"inputs": [AGE], "outputs": [{"name": "y"}]}, 400, "no output 'y'"),
    (INFER, (b"{}", {"Inference-Header-Content-Length": "9"}), 400, "Inference-Header-Content-Length"),
    (INFER, with_binary(USER, b"abc", 99), 400, "past the end"),
    (INFER, with_binary(USER, struct.pack("<IcIc", 1, b"a", 9, b"b")), 400, "cut off"),
    (INFER, with_binary(USER, struct.pack("<IcIc", 1, b"a", 1, b"\xff")), 400, "rows[1], field 'user'"),
    (INFER, with_binary({**USER, "datatype": "INT64"}, bytes(15)), 400, "'user' can't be read"),
    (
        INFER,
        with_binary({**USER, "datatype": "FP32"}, struct.pack("<2f", 1, 2**30)),
        400,
        "too large for a float",
    ),
]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"), BAD_REQUESTS, ids=[case[3] for case in BAD_REQUESTS]
)
def test_a_bad_request_is_refused_with_its_cause(running, path, body, status, message):
    server, rows, expected = running
    found, reply = server.call(path, *body) if isinstance(body, tuple) else server.call(path, body)
    assert (found, message in reply["error"]) == (status, True), reply
    assert server.predict(rows[:2]) == close_to(expected[:2])


def test_brackets_in_text_and_many_lists_are_no_nesting(running):
    server, *_ = running
    assert len(server.predict([{**GOOD, "word": '\\"' + "[" * 99, "tags": ["a"]}] * 99)) == 99


def test_a_reply_and_the_headers_are_bounded(running):
    server, *_ = running
    parameters = {"on_bad_rows": "null", "names": ["n" * 100_000]}
    status, reply = server.call("/predict", {"instances": [0] * 1000, "parameters": parameters})
    assert (status, reply["predictions"], len(json.dumps(reply)) < 50_000) == (200, [None] * 1000, True)
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"x" * 65_536)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_stalled_body_holds_its_place_until_it_times_out(monkeypatch):
    monkeypatch.setattr(app, "_BODY_SECONDS", 0.01)
    served = app.App(ServeSettings(model_dir="m", max_queue=1), Counters(1))
    served.model = SimpleNamespace(served=SimpleNamespace(version="1"))
    statuses = []

    async def send(message):
        statuses.extend([message["status"]] if "status" in message else [])

    def stalled():
        return served({"method": "POST", "path": "/predict", "headers": []}, asyncio.Event().wait, send)

    async def run():
        await asyncio.gather(stalled(), stalled())
        await stalled()

    asyncio.run(run())
    assert statuses == [429, 408, 408]


def test_a_body_in_chunks_has_the_same_limit(running):
    server, *_ = running
    for size, status in ((1, 200), (500, 413)):
        connection = server.connect()
        connection.request("POST", "/predict", iter([*[b" " * 1000] * size, b'{"instances": []}']))
        assert connection.getresponse().status == status
        connection.close()


def test_a_bad_row_may_get_null_and_the_metrics_count_all_workers(running):
    server, rows, expected = running
    before = server.metrics()
    with socket.create_connection(("127.0.0.1", server.port)) as abandoned:
        abandoned.sendall(b"POST /predict HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    sent = [rows[0], {**GOOD, "price": "free"}, "row", {**rows[1], "user": "new"}]
    for _ in range(10):
        _, reply = server.call("/predict", {"instances": sent, "parameters": {"on_bad_rows": "null"}})
    assert reply["predictions"][:3] == [pytest.approx(expected[0], abs=1e-6), None, None]
    assert [(each["row"], each["field"]) for each in reply["metadata"]["errors"]] == [(1, "price"), (2, None)]
    server.call("/predict", {})
    after = server.metrics()
    added = {key: after[key] - before[key] for key in before}
    assert [added["ctrforge_requests_total", status] for status in ("200", "400", "500")] == [10, 1, 0]
    assert [
        added[(f"ctrforge_{name}",)] for name in ("rows_total", "bad_rows_total", "request_seconds_count")
    ] == [20, 20, 11]
    assert added["ctrforge_score_sum", "clicked"] == pytest.approx(
        10 * sum(filter(None, reply["predictions"]))
    )
    assert added["ctrforge_score_bucket", "clicked", "+Inf"] == added["ctrforge_values_total", "user"] == 20
    assert added["ctrforge_unseen_values_total", "user"] == 10 + 10 * (rows[0]["user"] >= 40)
    assert after["ctrforge_model_info", "deepfm", server.call("/health")[1]["model_version"]] == 1
    assert 0 < after["ctrforge_unseen_share_in_validation", "user"] < 0.2


def test_several_labels_give_an_array_for_each_row(two_labels, tmp_path):
    rows, expected = rows_and_scores(two_labels, tmp_path)
    with serving("--model_dir", two_labels / "model", "--workers", 1, "--names", "stars,user") as server:
        assert np.abs(server.predict([[row["stars"], row["user"]] for row in rows]) - expected).max() < 1e-6


def test_only_vertex_ai_changes_the_default_address(monkeypatch):
    assert ServeSettings(model_dir="m").address == ("127.0.0.1", 8080)
    monkeypatch.setenv("AIP_HTTP_PORT", "7080")
    assert ServeSettings(model_dir="m").address == ("0.0.0.0", 7080)
    assert ServeSettings(model_dir="m", host="::1", port=0).address == ("::1", 0)
