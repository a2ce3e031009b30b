"""Checks that the images which the Dockerfile builds can run a job on its machine."""

from collections.abc import Mapping
from typing import Any, Literal

from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.log import log
from trainer.settings import TrainSettings
from vertex.jobs.machines import Machine

# The Dockerfile's target and, after a hyphen, the PyTorch build that TORCH_INDEX chose.
ImageType = Literal["hugectr", "portable", "portable-cu126", "portable-cpu"]

# The compute capabilities that each image has code for. HugeCTR trains from 60, but scores only from 70.
_CAPABILITIES = {
    "hugectr": range(70, 100),
    "portable": range(75, 130),
    "portable-cu126": range(60, 100),
    "portable-cpu": range(0),
}
# For these settings, any other value than those listed needs the embedded engine.
_HUGECTR_ACCEPTS: dict[str, tuple[Any, ...]] = {
    "engine": ("auto", "hugectr"),
    "device": ("auto", "cuda"),
    "kernels": ("auto",),
    "threads": (None,),
    "precision": ("fp32", "tf32"),
    "compression": ("none",),
    "accumulate_batches": (1,),
    "negative_samples": (None,),
    **dict.fromkeys(["embedding_l2", "weight_decay", "ema_decay"], (0,)),
    **dict.fromkeys(["embedding_init", "group_by"], (None,)),
    **dict.fromkeys(["shuffle", "compile", "profile", "regression", "log_target"], (None, False)),
}
_TRACKER_EXTRAS = {"mlflow_experiment": "mlflow", "mlflow_uri": "mlflow", "wandb_project": "wandb"}


def check_image(image_type: ImageType | None, machine: Machine, given: Mapping[str, Any]) -> list[str]:
    """Refuses a job that an image of this type can't run, and returns warnings if the type is unknown.

    `given` holds the trainer's or doctor's settings. An image of unknown type may be the user's own build, so
    it is never refused. Instead there is a warning for each standard image that couldn't run the job.
    """
    values = {o.name: o.convert(given[o.name]) for o in TrainSettings.options() if o.name in given}
    if image_type:
        problem = _incompatibility(image_type, machine, values) or _missing_tracker_library(values)
        if problem:
            raise SettingsError(f"--image_type {image_type} can't run this job: {problem}")
        return []
    possible = {"hugectr": ["hugectr"], "embedded": ["portable"], "auto": ["hugectr", "portable"]}
    problems = {
        f"the {name}": _incompatibility(name, machine, values)
        for name in possible[values.get("engine", "auto")]
    }
    problems["a standard"] = _missing_tracker_library(values)
    return [
        f"if --image is {which} image, it can't run this job: {why}" for which, why in problems.items() if why
    ]


def check_processor(image_type: ImageType | None, machine: Machine) -> None:
    """Refuses NVIDIA's x86 image on an Arm machine. Another image may have been built for Arm."""
    if machine.is_arm and image_type == "hugectr":
        raise SettingsError(
            f"{machine.type} has Arm processors, and the hugectr image is for x86. Choose another machine."
        )
    if machine.is_arm:
        log.warning(f"{machine.type} has Arm processors, and `make image` builds for x86. Check the image.")


def _missing_tracker_library(values: Mapping[str, Any]) -> str | None:
    """A message about a tracker whose library the standard images lack, or None."""
    for name, extra in _TRACKER_EXTRAS.items():
        if values.get(name):
            return (
                f"--{name} needs the `{extra}` extra, which the Dockerfile doesn't install. Build an image "
                "that has it, and give no --image_type."
            )
    return None


def _incompatibility(image_type: str, machine: Machine, values: Mapping[str, Any]) -> str | None:
    """A message on why an image can't run the job and what to do, or None if it can run the job."""
    if machine.gpus and machine.compute_capability not in _CAPABILITIES[image_type]:
        able = [name for name, supported in _CAPABILITIES.items() if machine.compute_capability in supported]
        return (
            f"it can't train and score on {machine.accelerator}, whose compute capability is "
            f"{machine.compute_capability / 10}. Choose another GPU, or the {' or '.join(able)} image."
        )
    if image_type != "hugectr":
        engine = EngineSettings(
            **{o.name: values[o.name] for o in EngineSettings.options() if o.name in values}
        )
        flags = ["--engine hugectr"] if engine.engine == "hugectr" else engine.hugectr_only_flags
        return f"{flags[0]} needs HugeCTR. Leave that out, or use the hugectr image." if flags else None
    if not machine.gpus:
        return f"HugeCTR needs a GPU, and {machine.type} has none. Choose a GPU, or the portable image."
    for name, accepted in _HUGECTR_ACCEPTS.items():
        if name in values and values[name] not in accepted:
            flag = f"--{name} {str(values[name]).lower()}"
            return f"{flag} needs PyTorch. Leave that out, or use the portable image."
    return None
