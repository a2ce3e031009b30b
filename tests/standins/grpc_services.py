"""Serves the methods of Google's services over gRPC on loopback, from dicts in the form of the REST API."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc


class StatusError(Exception):
    def __init__(self, code, message):
        self.code, self.message = getattr(grpc.StatusCode, code), message


def as_dict(message):
    return json.loads(type(message).to_json(message, use_integers_for_enums=False))


class Handlers(grpc.GenericRpcHandler):
    """Routes a call to the attribute of `target` that has the method's name."""

    def __init__(self, target, streaming=()):
        self._target, self._streaming = target, streaming

    def service(self, details):
        name = details.method.rpartition("/")[2]

        def answer(request, context):
            try:
                return self._target.answer(name, request)
            except StatusError as error:
                context.abort(error.code, error.message)

        def stream(request, context):
            try:
                yield from self._target.answer(name, request)
            except StatusError as error:
                context.abort(error.code, error.message)

        if name in self._streaming:
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(answer)


@contextlib.contextmanager
def grpc_port(target, streaming=()):
    with ThreadPoolExecutor(12) as pool:
        server = grpc.server(pool, [Handlers(target, streaming)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(0).wait()
