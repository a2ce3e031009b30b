"""The routes, as an ASGI application."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ctrforge.log import log
from inference.serving import metrics, open_inference
from inference.serving.batching import Batcher, InService, Places
from inference.serving.open_inference import HEADER_LENGTH, InferCall
from inference.serving.requests import RefusedError, Reply, encode_json, parse_json
from inference.serving.settings import ServeSettings
from inference.serving.vertex_protocol import VertexCall

_Receive = Callable[[], Awaitable[Mapping[str, Any]]]
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
_RETRY = ((b"retry-after", b"1"),)
_ERROR_HEADERS = {408: ((b"connection", b"close"),), 429: _RETRY, 503: _RETRY}
_BODY_SECONDS = 20


class _ClientLeftError(Exception):
    """The client closed the connection before its request was whole."""


class App:
    """One worker's application. `model` is None until the first model is ready."""

    def __init__(self, settings: ServeSettings, counters: metrics.Counters) -> None:
        self.model: InService | None = None
        # The lists of fields that a row which is given as an array may have.
        self.layouts: list[list[str]] = []
        self._settings = settings
        self._counters = counters
        self._batcher = Batcher(counters)
        self._places = Places(settings.max_queue)
        self._predict_paths = {"/predict", os.environ.get("AIP_PREDICT_ROUTE")}
        self._health_paths = {"/health", "/v2/health/ready", os.environ.get("AIP_HEALTH_ROUTE")}

    async def __call__(self, scope: Mapping[str, Any], receive: _Receive, send: Any) -> None:
        started = time.perf_counter()
        model = self.model
        is_post = scope["method"] == "POST"
        try:
            reply = await self._post(scope, receive, model) if is_post else self._get(scope, model)
        except RefusedError as error:
            reply = Reply(encode_json(error.body), error.status, headers=_ERROR_HEADERS.get(error.status, ()))
        except _ClientLeftError:
            return
        except Exception:
            log.exception("a request failed")
            reply = Reply(
                encode_json({"error": "the server failed on this request. Its log has the cause."}), 500
            )
        finally:
            self._places.release(receive)
        headers = [
            (b"content-type", reply.content_type),
            (b"content-length", b"%d" % len(reply.body)),
            *reply.headers,
        ]
        if model:
            headers.append((b"x-model-version", model.served.version.encode()))
        if is_post:
            self._counters.add_request(reply.status, time.perf_counter() - started)
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    def _get(self, scope: Mapping[str, Any], model: InService | None) -> Reply:
        path = scope["path"]
        action = self._model_action(path, model)
        if scope["method"] not in ("GET", "HEAD"):
            raise RefusedError(405, "this server takes only GET and POST.")
        if path in self._health_paths or action == "/ready":
            return Reply(encode_json({"ready": True, "model_version": _ready(model).served.version}))
        if path == "/v2/health/live":
            return Reply(encode_json({"live": True}))
        if path == "/metrics":
            return Reply(
                metrics.render(self._counters, model.counters if model else None), 200, metrics.CONTENT_TYPE
            )
        if path in ("/v2", "/v2/"):
            return Reply(encode_json(open_inference.SERVER_METADATA))
        if action == "":
            return Reply(
                encode_json(open_inference.model_metadata(self._settings.model_name, _ready(model).served))
            )
        if path in self._predict_paths or action == "/infer":
            raise RefusedError(405, "rows are sent with POST.")
        raise self._no_route_error()

    async def _post(self, scope: Mapping[str, Any], receive: _Receive, model: InService | None) -> Reply:
        is_predict = scope["path"] in self._predict_paths
        if not is_predict and self._model_action(scope["path"], model) != "/infer":
            raise self._no_route_error()
        model = _ready(model)
        headers = dict(scope["headers"])
        body = await _in_time(self._read_body(headers, receive))
        online = model.served.online
        call: VertexCall | InferCall | None = (
            VertexCall.if_plain(body, online, self._settings) if is_predict else None
        )
        if call is None:
            length = _header_length(headers, len(body)) if HEADER_LENGTH in headers else len(body)
            content = parse_json(body[:length], self._settings)
            # Vertex AI's rawPredict sends any protocol to the predict route.
            if is_predict and ("instances" in content or "inputs" not in content):
                call = VertexCall.of(content, online, self.layouts, self._settings)
            else:
                call = InferCall(content, body[length:], model.served, self._settings)
        scores, problems = await self._batcher.score(model, call.request, len(body))
        reply = call.reply(scores, problems)
        self._counters.add("rows", len(scores) - len(problems))
        if problems:
            self._counters.add("bad_rows", len(problems))
        return reply

    async def _read_body(self, headers: Mapping[bytes, bytes], receive: _Receive) -> bytes:
        if headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise RefusedError(415, "the body is compressed. Send it without Content-Encoding.")
        limit = self._settings.max_request_bytes
        parts = []
        size = 0
        declared = int(headers.get(b"content-length", 0))
        while max(size, declared) <= limit:
            self._places.take(receive, max(size, declared))
            message = await receive()
            if message["type"] != "http.request":
                raise _ClientLeftError
            parts.append(message.get("body", b""))
            size += len(parts[-1])
            if not message.get("more_body") and size <= limit:
                return b"".join(parts)
        raise RefusedError(413, f"the body is over {limit:,} bytes, which is --max_request_bytes. Divide it.")

    def _model_action(self, path: str, model: InService | None) -> str | None:
        """What a path under /v2/models asks of the model, such as "/infer". Any other path gives None."""
        if not (found := _MODEL_PATH.fullmatch(path)):
            return None
        if found[1] != self._settings.model_name:
            raise RefusedError(404, f"there is no such model. This one is {self._settings.model_name!r}.")
        if found[2] not in (None, version := _ready(model).served.version):
            raise RefusedError(404, f"there is no such version. The one in service is {version}.")
        return found[3] or ""

    def _no_route_error(self) -> RefusedError:
        infer = f"/v2/models/{self._settings.model_name}/infer"
        return RefusedError(
            404, f"there is no such route. POST rows to /predict or {infer}, or GET /health or /metrics."
        )


async def _in_time(reading: Awaitable[bytes]) -> bytes:
    """Refuses a body that stalls, which would hold its places. `asyncio.wait_for` costs a task for each."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    deadline = loop.time() + _BODY_SECONDS
    timer = loop.call_later(_BODY_SECONDS + 0.1, task.cancel)
    try:
        return await reading
    except asyncio.CancelledError:
        if loop.time() < deadline:
            raise
        raise RefusedError(408, f"the body has not arrived within {_BODY_SECONDS} seconds.") from None
    finally:
        timer.cancel()


def _ready(model: InService | None) -> InService:
    if model is None:
        raise RefusedError(503, "the model is still loading. Try again soon.")
    return model


def _header_length(headers: Mapping[bytes, bytes], size: int) -> int:
    """The length of the JSON that comes before binary tensors."""
    given = headers[HEADER_LENGTH]
    if not given.isdigit() or len(given) > 18 or int(given) > size:
        raise RefusedError(400, "Inference-Header-Content-Length must be the length of the body's JSON.")
    return int(given)
