"""A stand-in for BigQuery: the Storage Read API over gRPC, and load jobs over REST.

As in the real service, each read has its own order of rows. DuckDB applies the row filter.
"""

import io
import json
import re
import threading
from http.server import HTTPServer

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.standins.grpc_services import StatusError, grpc_port
from tests.support.cloud import QuietHandler

_BATCH_ROWS = 100


class BigQuery(HTTPServer):
    """`tables` and `descriptions` go by `project.dataset.table`. Each stream is cut once, after one batch."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tables, self.descriptions, self.sessions = {}, {}, []
        self.streams, self.cut, self.job = {}, set(), None

    def answer(self, method, content):
        from google.cloud.bigquery_storage_v1 import types

        request = getattr(types, f"{method}Request").deserialize(content)
        if method == "ReadRows":
            return self._read_rows(request, types.ReadRowsResponse)
        self.sessions.append(request)
        name = ".".join(request.read_session.table.split("/")[1::2])
        if name not in self.tables:
            raise StatusError("NOT_FOUND", f"Not found: Table {name}")
        options, table = request.read_session.read_options, self.tables[name]
        named = table.select([name for name in table.column_names if name in options.row_restriction])
        numbered = duckdb.connect().from_arrow(named.append_column("_number", [np.arange(len(table))]))
        try:
            kept = (
                numbered.filter(options.row_restriction or "true").project("_number").fetchnumpy()["_number"]
            )
        except duckdb.Error:
            raise StatusError("INVALID_ARGUMENT", "Query error: Unrecognized name") from None
        table = table.select([n for n in table.column_names if n in (options.selected_fields or [n])])
        order = np.random.default_rng(len(self.sessions)).permutation(kept)
        parts = np.array_split(order, min(3, request.max_stream_count)) if len(order) else []
        streams = {
            f"sessions/{len(self.sessions)}/streams/{n}": table.take(part) for n, part in enumerate(parts)
        }
        self.streams |= streams
        schema = {"serialized_schema": table.schema.serialize().to_pybytes()}
        return types.ReadSession.serialize(
            types.ReadSession(arrow_schema=schema, streams=[{"name": n} for n in streams])
        )

    def _read_rows(self, request, response):
        for batch in self.streams[request.read_stream][request.offset :].to_batches(_BATCH_ROWS):
            content = {"serialized_record_batch": batch.serialize().to_pybytes()}
            yield response.serialize(response(arrow_record_batch=content, row_count=len(batch)))
            if request.read_stream not in self.cut:
                self.cut.add(request.read_stream)
                raise StatusError("UNAVAILABLE", "the connection was lost")


class _Handler(QuietHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if "/jobs/" in path:
            return self._answer(self.server.job)
        project, dataset, table = re.search(
            r"projects/([^/]+)/datasets/(\w+)(?:/tables/(.+))?", path
        ).groups()
        reference, name = {"projectId": project, "datasetId": dataset}, f"{project}.{dataset}.{table}"
        if not table and any(each.startswith(f"{project}.{dataset}.") for each in self.server.tables):
            return self._answer({"datasetReference": reference, "location": "US"})
        if name not in self.server.tables:
            return self._answer({"error": {"code": 404, "message": f"Not found: {path}"}}, 404)
        description = self.server.descriptions.get(name)
        self._answer({"tableReference": {**reference, "tableId": table}, "description": description})

    def do_POST(self):
        self.server.job = {**json.loads(self._body()), "status": {"state": "DONE"}}
        self.send_response(200)
        self.send_header("Location", f"http://127.0.0.1:{self.server.server_port}/upload/1")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def do_PUT(self):
        load = self.server.job["configuration"]["load"]
        assert load["sourceFormat"] == "PARQUET"
        name = "{projectId}.{datasetId}.{tableId}".format(**load["destinationTable"])
        rows = pq.read_table(io.BytesIO(self._body()))
        appended = [self.server.tables[name]] if name in self.server.tables else []
        self.server.tables[name] = (
            rows if load["writeDisposition"] == "WRITE_TRUNCATE" else pa.concat_tables([*appended, rows])
        )
        self.server.descriptions[name] = load.get("destinationTableProperties", {}).get("description")
        self._answer(self.server.job)

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _answer(self, content, code=200):
        self.reply(json.dumps(content).encode(), code)


@pytest.fixture
def bigquery(offline, monkeypatch):
    with BigQuery() as server, grpc_port(server, ["ReadRows"]) as port:
        offline(port)
        offline(server.server_port)
        monkeypatch.setenv("BIGQUERY_STORAGE_EMULATOR_HOST", f"127.0.0.1:{port}")
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
