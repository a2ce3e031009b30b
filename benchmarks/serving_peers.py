"""Serves an ONNX export with examples/score_onnx.py on loopback, in FastAPI, MLServer or KServe.

PEER_PYTHON benchmarks/serving_peers.py fastapi|mlserver|kserve MODEL.onnx PORT

Each peer has one process and one thread for onnxruntime, and logs no requests.
"""

import asyncio
import functools
import logging
import runpy
import sys
from pathlib import Path
from typing import Any

import uvicorn

_EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/score_onnx.py"))
HOST = "127.0.0.1"


@functools.cache
def example_model() -> Any:
    runtime = _EXAMPLE["onnxruntime"]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    model = _EXAMPLE["Model"](sys.argv[2])
    model.session = runtime.InferenceSession(sys.argv[2], options, providers=["CPUExecutionProvider"])
    return model


def serve_fastapi(port: int) -> None:
    from fastapi import FastAPI

    app = FastAPI()

    @app.post("/predict")
    async def predict(body: dict) -> dict:
        return {"predictions": example_model().score(body["instances"])[:, 0].tolist()}

    uvicorn.run(app, host=HOST, port=port, log_level="error")


def serve_kserve(port: int) -> None:
    import kserve

    class Model(kserve.Model):
        async def predict(self, payload: dict, headers: dict | None = None) -> dict:
            return {"predictions": example_model().score(payload["instances"])[:, 0].tolist()}

    real = uvicorn.Config
    # KServe has no setting for its address.
    uvicorn.Config = lambda *arguments, **settings: real(
        *arguments, **{**settings, "host": HOST, "log_level": "error", "access_log": False}
    )
    model = Model("model")
    model.ready = True
    kserve.ModelServer(http_port=port, enable_grpc=False, enable_latency_logging=False).start([model])


def serve_mlserver(port: int) -> None:
    import mlserver
    import uvloop
    from mlserver.codecs import NumpyCodec
    from mlserver.types import InferenceRequest, InferenceResponse

    class Model(mlserver.MLModel):
        async def predict(self, payload: InferenceRequest) -> InferenceResponse:
            columns = {tensor.name: tensor.data.root for tensor in payload.inputs}
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            output = NumpyCodec.encode_output("score", example_model().score(rows))
            return InferenceResponse(model_name="model", outputs=[output])

    globals()["Model"] = Model  # MLServer finds the class by its name

    async def run() -> None:
        settings = {"host": HOST, "http_port": port, "grpc_port": 0, "metrics_endpoint": None}
        server = mlserver.MLServer(mlserver.Settings(**settings, debug=False, parallel_workers=0))
        await server.start([mlserver.ModelSettings(name="model", implementation="__main__.Model")])

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(run())


if __name__ == "__main__":
    logging.disable(logging.INFO)
    peer, port = sys.argv[1], int(sys.argv[3])
    {"fastapi": serve_fastapi, "kserve": serve_kserve, "mlserver": serve_mlserver}[peer](port)
