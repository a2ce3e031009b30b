"""`ctrforge export`: a saved model as ONNX, and beside it all that is needed to feed it raw rows."""

import contextlib
import importlib.util
from dataclasses import dataclass
from typing import Any

from ctrforge import __version__
from ctrforge.cli import Command
from ctrforge.errors import ModelError, OutputError, as_typed, missing_extra
from ctrforge.io import mirror
from ctrforge.io.folder import Format, checksum, holds_other_files
from ctrforge.io.paths import local_path
from ctrforge.io.staging import replacing
from ctrforge.log import log
from ctrforge.settings import Settings, setting, takes
from ctrforge.store.model import MODEL_FORMAT, WORKFLOW_FOLDER, WORKFLOW_FORMAT, SavedModel
from inference.outputs import output_path, writing_output

EXPORT_FORMAT = Format("export", 1, "export.json", ModelError)
WEIGHTS_FILE = "weights.bin"
# Protocol Buffers hold up to 2 GiB, which leaves room for the nodes.
MOST_INLINE_BYTES = 2_000_000_000


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    model_dir: str = setting(help="the folder of a saved model")
    output: str = setting(help="the NAME.onnx file to write; the folder NAME.assets goes beside it")


@takes(ExportSettings)
def export(**settings: Any) -> dict[str, Any]:
    """Takes the settings of `ctrforge export`. Returns the paths `output` and `assets`."""
    chosen = ExportSettings.from_values(settings)
    output = output_path("--output", chosen.output, [".onnx"])
    if importlib.util.find_spec("onnx") is None:
        raise missing_extra("export", "onnx")
    from inference.onnx_export.builder import Builder
    from inference.onnx_export.model import OUTPUT, lower_model
    from inference.onnx_export.tables import PADDING, table_bytes

    root, assets = local_path(chosen.model_dir), output.with_suffix(".assets")
    if (model := SavedModel.find(root)) is None:
        raise ModelError(
            f"{root} has no {MODEL_FORMAT.manifest_name}, which would name its columns. Give a folder that "
            "`ctrforge train` wrote; its --init_from takes HugeCTR's own files."
        )
    if holds_other_files(mirror.sync_listing(assets), EXPORT_FORMAT):
        raise OutputError(f"{assets} holds files that are not an export's. Move them, or change --output.")
    weights = model.weights(mapped=True)
    is_large = weights.dense.nbytes + sum(map(table_bytes, weights.tables)) > MOST_INLINE_BYTES

    with writing_output("--output", output) as stream, replacing(assets, EXPORT_FORMAT) as staging:
        with open(staging.path / WEIGHTS_FILE, "wb") if is_large else contextlib.nullcontext() as file:
            builder = Builder((file, f"{assets.name}/{WEIGHTS_FILE}") if file else None)
            inputs = lower_model(builder, model.graph, model.schema, weights)
        if model.has_workflow:
            model.workflow_folder(WORKFLOW_FORMAT).copy_to(staging.path / WORKFLOW_FOLDER)
        else:
            log.warning(
                f"{root} has no workflow, so the export takes ids and values as its dataset had them."
            )
        # The two can't be replaced in one step, so each says which model it belongs to.
        identity = checksum(model.folder.path(MODEL_FORMAT.manifest_name))
        builder.model.producer_name, builder.model.producer_version = "ctrforge", __version__
        builder.model.metadata_props.add(key="ctrforge.model", value=identity)
        stream.write(builder.model.SerializeToString())
        stream.flush()
        described = {"name": OUTPUT, "labels": list(model.schema.labels), "task": model.schema.task}
        staging.commit({"model": identity, "inputs": inputs, "padding": PADDING, "output": described})
    return {
        "output": as_typed(output),
        "assets": as_typed(assets),
        "table_rows": sum(len(rows.keys) for rows in weights.tables),
        "external_data": is_large,
    }


command = Command("export", "Write a saved model as ONNX.", ExportSettings, export)
