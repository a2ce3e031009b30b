"""The data that the image's entrypoint trains on when the user names none."""

import os
from collections.abc import Sequence

from ctrforge.errors import SettingsError
from ctrforge.flags import read_layers
from ctrforge.runtime import docker_run
from ctrforge.runtime.environment import job_id, vertex_folder
from ctrforge.settings import Option

_WORKING_FOLDER_DATA = ("data/train", "data/valid")
# The second choice: a Criteo dataset in NVTabular's layout, mounted at /criteo.
_CRITEO_FILE_LISTS = (
    "/criteo/criteo_processed_parquet_1/_train_file_list.txt",
    "/criteo/criteo_processed_parquet_1/_test_file_list.txt",
)
# The trainer's options that decide the defaults. Its other flags are ignored here.
_OPTIONS = (
    Option("train_data", str, short="t"),
    Option("valid_data", str, short="v"),
    Option("model_dir", str),
    Option("device", str),
)


def with_default_data(flags: Sequence[str]) -> list[str]:
    """Prepends flags for the default data to the trainer's flags, unless those or --config name data."""
    if {"-h", "--help"} & set(flags):
        return list(flags)
    config, given = read_layers(_OPTIONS, flags, "ctrforge train", strict=False)
    chosen = {name: value for name, value in {**config, **given}.items() if value is not None}
    if "train_data" in chosen or "valid_data" in chosen:
        return list(flags)
    for train, valid in (_WORKING_FOLDER_DATA, _CRITEO_FILE_LISTS):
        if os.path.exists(train) and os.path.exists(valid):
            defaults = [f"--train_data={train}", f"--valid_data={valid}"]
            has_model_dir = "model_dir" in chosen or job_id() or vertex_folder("model_dir")
            if (train, valid) == _WORKING_FOLDER_DATA and not has_model_dir:
                defaults.append("--model_dir=model")
            return [*defaults, *flags]
    if not flags:
        return ["--help"]
    if job_id():
        return list(flags)  # the trainer then asks for its data flags
    line = docker_run.command_line(flags, with_gpus=str(chosen.get("device")).lower() != "cpu")
    raise SettingsError(
        f"no data was named, and {os.getcwd()} doesn't hold both data/train and data/valid. Give "
        "--train_data and --valid_data, or run this in the folder where `preprocess --output data` made "
        f"them:\n\n  {line}\n"
    )
