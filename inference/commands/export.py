"""`ctrforge export`: writes a saved model as ONNX with a folder of assets, or as a repository for Triton."""

import contextlib
import importlib.util
from dataclasses import dataclass
from typing import Any, Literal

from ctrforge import __version__
from ctrforge.cli import Command
from ctrforge.data.schema import Schema
from ctrforge.errors import ModelError, OutputError, SettingsError, as_typed, missing_extra
from ctrforge.io import mirror
from ctrforge.io.folder import Format, checksum, holds_other_files
from ctrforge.io.paths import local_path
from ctrforge.io.staging import replacing
from ctrforge.log import log
from ctrforge.settings import Settings, setting, takes
from ctrforge.store.model import MODEL_FORMAT, WORKFLOW_FOLDER, WORKFLOW_FORMAT, SavedModel
from inference.outputs import output_path, writing_output
from inference.scoring.subgraph import SCORE, Subgraph, layer_across_rows, output_widths
from inference.settings import check_model_name
from inference.triton_export.repository import write_repository
from preprocess.workflow.shipping import copy_for_scoring

# Version 2 adds sequence inputs and named outputs. Any other export is still written as version 1.
EXPORT_FORMAT = Format("export", 2, "export.json", ModelError)
WEIGHTS_FILE = "weights.bin"
# Larger weights go into WEIGHTS_FILE, as an ONNX file holds at most 2 GiB, including its nodes.
MAX_INLINE_BYTES = 2_000_000_000


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    """The settings of `ctrforge export`."""

    _NAME_LISTS = ("outputs",)

    model_dir: str = setting(
        help="folder of the saved model to export", group="Model and output", metavar="DIR"
    )
    output: str = setting(
        help="the NAME.onnx file to write, with the folder NAME.assets beside it; for Triton, a folder",
        group="Model and output",
        metavar="PATH",
    )
    format: Literal["onnx", "triton"] = setting(
        "onnx",
        help="onnx takes transformed features; a triton repository takes raw rows",
        group="Model and output",
    )
    model_name: str | None = setting(
        None,
        help="the model's name in a Triton repository (default: model)",
        group="Model and output",
        metavar="NAME",
    )
    outputs: tuple[str, ...] = setting(
        (),
        help="export only these outputs to ONNX, with only the inputs that they need: score, or names that "
        "the model gives with `output` (default: all)",
        group="Model and output",
        metavar="NAME",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outputs and self.format != "onnx":
            raise SettingsError(
                "--outputs applies to ONNX only. With Triton, each request names its outputs."
            )
        if self.model_name is not None:
            if self.format != "triton":
                raise SettingsError("--model_name applies to --format triton only. Leave it out.")
            check_model_name(self.model_name)


@takes(ExportSettings)
def export(**settings: Any) -> dict[str, Any]:
    """Writes a saved model as ONNX or as a model repository for Triton, as `ctrforge export` does.

    For ONNX, it returns a dict with the paths `output` and `assets`, the count of embedding `table_rows`, and
    whether the weights went into a file of their own, as `external_data`. For Triton, the dict has `output`,
    `model_name` and the path of the `requirements`. Raises `SettingsError` if ONNX lacks the `onnx` extra,
    `ModelError` for a missing or damaged model, and `OutputError` if the export can't be written.
    """
    chosen = ExportSettings.from_values(settings)
    if chosen.format == "triton":
        return write_repository(
            local_path(chosen.model_dir), local_path(chosen.output), chosen.model_name or "model"
        )
    output = output_path("--output", chosen.output, [".onnx"])
    if importlib.util.find_spec("onnx") is None:
        raise missing_extra("export", "onnx")
    from inference.onnx_export.builder import OnnxBuilder
    from inference.onnx_export.inputs import PADDING
    from inference.onnx_export.model import lower_model
    from inference.onnx_export.tables import max_table_bytes

    root = local_path(chosen.model_dir)
    assets = output.with_suffix(".assets")
    model = SavedModel.find(root)
    if model is None:
        raise ModelError(
            f"{root} has no {MODEL_FORMAT.manifest_name}, which would name its columns.",
            "Give a folder that `ctrforge train` wrote. Its --init_from flag reads HugeCTR's own files.",
        )
    if holds_other_files(mirror.sync_listing(assets), EXPORT_FORMAT):
        raise OutputError(
            f"{assets} holds files that are not an export's.", "Move those files, or change --output."
        )
    part = Subgraph.of(model.graph, model.schema, chosen.outputs or list(output_widths(model.graph)))
    if layer := layer_across_rows(model.graph):
        log.warning(f"{layer} The export keeps that, as HugeCTR's own converter does.")
    weights = model.weights(mapped=True)
    tables = [
        rows
        for table, slots, rows in zip(model.graph.tables, model.schema.sparse, weights.tables, strict=True)
        if part.reads(table.name) and any(slot.name in part.columns for slot in slots)
    ]
    is_large = weights.dense.nbytes + sum(map(max_table_bytes, tables)) > MAX_INLINE_BYTES

    with writing_output("--output", output) as stream, replacing(assets, EXPORT_FORMAT) as staging:
        with open(staging.path / WEIGHTS_FILE, "wb") if is_large else contextlib.nullcontext() as file:
            builder = OnnxBuilder((file, f"{assets.name}/{WEIGHTS_FILE}") if file else None)
            inputs = lower_model(builder, model.graph, model.schema, weights, list(part.results))
        if model.has_workflow:
            copy_for_scoring(model.workflow_folder(WORKFLOW_FORMAT), staging.path / WORKFLOW_FOLDER)
        else:
            log.warning(
                f"{root} has no workflow, so the export takes ids and values as its dataset had them."
            )
        # The ONNX file and its assets can't be replaced in one step, so each records its model's checksum.
        identity = checksum(model.folder.path(MODEL_FORMAT.manifest_name))
        builder.model.producer_name = "ctrforge"
        builder.model.producer_version = __version__
        builder.model.metadata_props.add(key="ctrforge.model", value=identity)
        stream.write(builder.model.SerializeToString())
        stream.flush()
        outputs = _output_entries(part, model.schema)
        version = 2 if "outputs" in outputs or any(each["kind"] == "sequence" for each in inputs) else 1
        staging.commit(
            {"format_version": version, "model": identity, "inputs": inputs, "padding": PADDING, **outputs}
        )
    return {
        "output": as_typed(output),
        "assets": as_typed(assets),
        "table_rows": sum(len(rows.keys) for rows in tables),
        "external_data": is_large,
    }


def _output_entries(part: Subgraph, schema: Schema) -> dict[str, Any]:
    """The entries of export.json that describe the score and the named outputs, where the export has them."""
    entries: dict[str, Any] = {}
    if SCORE in part.results:
        entries["output"] = {"name": SCORE, "labels": list(schema.labels), "task": schema.task}
        if schema.regression_labels:
            entries["output"]["regression_labels"] = list(schema.regression_labels)
    if named := [{"name": name, "width": width} for name, width in part.widths.items() if name != SCORE]:
        entries["outputs"] = named
    return entries


command = Command(
    "export",
    "Write a saved model as ONNX, or for Triton.",
    ExportSettings,
    export,
    example="ctrforge export --model_dir model --output model.onnx",
)
