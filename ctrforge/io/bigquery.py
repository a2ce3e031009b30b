"""Reads a BigQuery table into a temporary Parquet file, and loads such a file into a table."""

import contextlib
import importlib.util
import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ctrforge.errors import CtrforgeError, DataError, OutputError, SettingsError, missing_extra
from ctrforge.io.scratch import local_scratch

_URL = re.compile(
    r"bq://(?P<project>[a-z0-9][a-z0-9.:-]*)\.(?P<dataset>\w+)\.(?P<table>[\w -]+)"
    r"(?:\?(?:columns=(?P<columns>[^&]+)(?:&|$))?(?:where=(?P<where>.+))?)?",
    re.DOTALL,
)
_STREAMS = 8
_ROW_GROUP_BYTES = 32 << 20
# Marks a table that may be replaced.
_DESCRIPTION = "Scores that ctrforge predict wrote, and that its next run may replace."
# The scratch space and the tables read so far, within `reading_once`.
_reads: ContextVar[tuple[contextlib.ExitStack, dict[str, Path]] | None] = ContextVar("reads", default=None)


def is_table(location: Any) -> bool:
    return isinstance(location, str) and location.startswith("bq://")


@dataclass(frozen=True)
class Table:
    """A table, with the columns and the condition on rows that its URL gives."""

    url: str
    project: str
    dataset: str
    name: str
    columns: tuple[str, ...]
    where: str

    @classmethod
    def at(cls, url: str) -> "Table":
        if not (found := _URL.fullmatch(url)):
            raise SettingsError(
                f"{url} names no BigQuery table.",
                "Write bq://PROJECT.DATASET.TABLE, and any options like ?columns=A,B&where=CONDITION.",
            )
        columns = tuple(name.strip() for name in (found["columns"] or "").split(",") if name.strip())
        return cls(url, found["project"], found["dataset"], found["table"], columns, found["where"] or "")

    @property
    def billed_project(self) -> str:
        # Inside a Vertex AI job, the project of the default credentials is one of Google's.
        return os.environ.get("CLOUD_ML_PROJECT_ID") or os.environ.get("GOOGLE_CLOUD_PROJECT") or self.project


@contextlib.contextmanager
def reading_once() -> Iterator[None]:
    """Within the block, each table is read once, so that all passes see the same rows in the same order."""
    if _reads.get() is not None:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(_reads.reset, _reads.set((stack, {})))
        yield


def local_copy(url: str) -> Path:
    """A Parquet file of a table's rows, which lasts until `reading_once` ends."""
    reads = _reads.get()
    assert reads, "tables can be read only within `reading_once`"
    stack, files = reads
    if url not in files:
        table = Table.at(url)
        file = stack.enter_context(local_scratch()) / "rows.parquet"
        with _explaining(f"read {url}", DataError):
            _download(table, file)
        files[url] = file
    return files[url]


def _download(table: Table, file: Path) -> None:
    """Writes one snapshot of the table, from several streams at once."""
    from google.cloud import bigquery_storage_v1 as storage

    client = _read_client(storage)
    session = client.create_read_session(
        parent=f"projects/{table.billed_project}",
        read_session={
            "table": f"projects/{table.project}/datasets/{table.dataset}/tables/{table.name}",
            "data_format": "ARROW",
            "read_options": {"selected_fields": table.columns, "row_restriction": table.where},
        },
        max_stream_count=_STREAMS,
    )
    schema = pa.ipc.read_schema(pa.py_buffer(session.arrow_schema.serialized_schema))
    lock = threading.Lock()
    has_failed = threading.Event()

    def copy(stream: Any) -> None:
        batches: list[pa.RecordBatch] = []
        size = 0
        for response in client.read_rows(stream.name):  # it resumes by itself after a lost connection
            if has_failed.is_set():
                return
            content = pa.py_buffer(response.arrow_record_batch.serialized_record_batch)
            batches.append(pa.ipc.read_record_batch(content, schema))
            if (size := size + len(content)) >= _ROW_GROUP_BYTES:
                write(batches)
                batches, size = [], 0
        write(batches)

    def write(batches: list[pa.RecordBatch]) -> None:
        with lock:
            writer.write_table(pa.Table.from_batches(batches, schema))

    try:
        writer = pq.ParquetWriter(file, schema)
    except pa.ArrowNotImplementedError as error:
        raise DataError(
            f"{table.url} has a type that can't be read ({error}).", "Choose the others with ?columns=."
        ) from None
    with writer, contextlib.closing(client.transport), ThreadPoolExecutor(_STREAMS) as pool:
        try:
            list(pool.map(copy, session.streams))
        finally:
            has_failed.set()


def _read_client(storage: Any) -> Any:
    if not (emulator := os.environ.get("BIGQUERY_STORAGE_EMULATOR_HOST")):
        return storage.BigQueryReadClient()
    import grpc

    channel = grpc.insecure_channel(emulator, [("grpc.max_receive_message_length", -1)])
    return storage.BigQueryReadClient(
        transport=storage.BigQueryReadClient.get_transport_class("grpc")(channel=channel)
    )


@contextlib.contextmanager
def replacing_table(url: str) -> Iterator[BinaryIO]:
    """Opens a stream for Parquet, whose rows replace the table's in one step if the block succeeds.

    A table that ctrforge didn't create is refused before the block begins.
    """
    table = Table.at(url)
    if table.columns or table.where:
        raise SettingsError(f"{url} can't be written, because it has a filter.", "Name only the table.")
    with _explaining(f"write {url}", OutputError):
        from google.api_core.exceptions import NotFound
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import bigquery

        is_emulated = "BIGQUERY_EMULATOR_HOST" in os.environ
        client = bigquery.Client(table.billed_project, AnonymousCredentials() if is_emulated else None)
        dataset = client.get_dataset(bigquery.DatasetReference(table.project, table.dataset))
        with contextlib.suppress(NotFound):
            if client.get_table(dataset.table(table.name)).description != _DESCRIPTION:
                raise OutputError(
                    f"{url} is a table that ctrforge didn't write, and would be lost.", "Name a new table."
                )
    with local_scratch() as scratch, open(scratch / "rows.parquet", "w+b") as stream:
        yield stream
        settings = bigquery.LoadJobConfig(
            source_format="PARQUET",
            write_disposition="WRITE_TRUNCATE",
            destination_table_description=_DESCRIPTION,
        )
        settings.parquet_options = bigquery.ParquetOptions.from_api_repr({"enableListInference": True})
        with _explaining(f"write {url}", OutputError):
            target = dataset.table(table.name)
            client.load_table_from_file(
                stream, target, rewind=True, location=dataset.location, job_config=settings
            ).result()


@contextlib.contextmanager
def _explaining(action: str, error_type: type[CtrforgeError]) -> Iterator[None]:
    """Turns the exceptions of Google's libraries into one message."""
    modules = "google", "google.cloud", "google.cloud.bigquery", "google.cloud.bigquery_storage_v1"
    if not all(map(importlib.util.find_spec, modules)):
        raise missing_extra("bq://", "bigquery")
    from google.api_core.exceptions import GoogleAPIError
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except GoogleAuthError as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise error_type(
            f"Google Cloud's credentials don't work ({cause}).",
            "Run `gcloud auth application-default login`.",
        ) from None
    except GoogleAPIError as error:
        cause = " ".join(str(getattr(error, "message", error)).split()).rstrip(".")
        raise error_type(
            f"BigQuery failed to {action}: {cause}.",
            "Check the names, the filter and your rights. A view must first be saved as a table.",
        ) from None
