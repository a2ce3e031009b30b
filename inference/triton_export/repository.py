"""Writes a Triton model repository that takes raw rows, with the model and the code that scores it."""

from pathlib import Path
from typing import Any

from ctrforge.errors import ModelError, OutputError, as_typed
from ctrforge.io import mirror
from ctrforge.io.folder import Format, checksum, holds_other_files
from ctrforge.io.staging import replacing
from ctrforge.io.transfer import copy_file
from ctrforge.store.model import MODEL_FORMAT
from inference.scoring.online import open_with_workflow
from inference.scoring.subgraph import output_widths
from inference.scoring.tensors import TensorInput, tensor_inputs

TRITON_FORMAT = Format("triton", 1, "triton.json", ModelError)
_PACKAGES = ("ctrforge", "inference", "preprocess")
_REQUIREMENTS = "requirements.txt"
_MODEL_PY = '''"""Scores raw rows with the model in model/, using the copy of ctrforge in library/."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "library"))
from inference.triton_export.backend import RawRowsModel


class TritonPythonModel(RawRowsModel):
    root = Path(__file__).parent / "model"
'''


def write_repository(root: Path, output: Path, name: str) -> dict[str, Any]:
    """Writes the repository `output`, whose one model is called `name`, for the saved model in `root`."""
    model, fitted = open_with_workflow(root)
    if holds_other_files(mirror.sync_listing(output), TRITON_FORMAT):
        raise OutputError(
            f"{output} holds files that are not an export's.", "Move those files, or change --output."
        )
    with replacing(output, TRITON_FORMAT) as staging:
        version = staging.path / name / "1"
        model.folder.copy_to(version / "model")
        source = Path(__file__).parents[2]
        for file in (file for package in _PACKAGES for file in (source / package).rglob("*.py")):
            copy_file(file, version / "library" / file.relative_to(source))
        (version / "model.py").write_text(_MODEL_PY, "ascii")
        (version.parent / "config.pbtxt").write_text(
            _config(tensor_inputs(fitted), output_widths(model.graph)), "ascii"
        )
        copy_file(Path(__file__).with_name(_REQUIREMENTS), staging.path / _REQUIREMENTS)
        staging.commit({"model": checksum(model.folder.path(MODEL_FORMAT.manifest_name)), "name": name})
    return {
        "output": as_typed(output),
        "model_name": name,
        "requirements": as_typed(output / _REQUIREMENTS),
    }


def _config(inputs: dict[str, TensorInput], widths: dict[str, int]) -> str:
    """The model's config.pbtxt. Triton must not batch, because all rows share a tensor of one row."""
    entries = (
        f'  {{ name: "{_escaped(name)}" data_type: {"TYPE_STRING" if tensor.is_text else "TYPE_FP64"} '
        f"dims: {tensor.shape} optional: true }}"
        for name, tensor in inputs.items()
    )
    outputs = (f'{{ name: "{name}" data_type: TYPE_FP32 dims: [-1, {n}] }}' for name, n in widths.items())
    lines = [
        'backend: "python"',
        "max_batch_size: 0",
        "input [",
        ",\n".join(entries),
        "]",
        f"output [ {', '.join(outputs)} ]",
        "instance_group [ { kind: KIND_CPU count: 1 } ]",
    ]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Text for a quoted string of protobuf's text format, with any unsafe byte in octal."""
    return "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
