"""The doctor's checks of the software, the driver and the engine."""

import json
import platform
import sys
from dataclasses import asdict, dataclass
from importlib import metadata

from ctrforge import __version__
from ctrforge.engines.choice import choose_engine, diagnose
from ctrforge.engines.diagnosis import Finding
from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import CtrforgeError, NoGpuError
from ctrforge.runtime import cuda_driver, docker_run
from trainer.doctor.children import ChildRunner
from trainer.doctor.settings import DoctorSettings
from trainer.doctor.steps import REPORT_IT, StepLog

_LIBRARIES = ("numpy", "pyarrow", "numba", "duckdb", "torch", "triton", "mpi4py")
_NO_GPU_REMEDY = "Check that `nvidia-smi` works. In Docker, pass `--gpus all` before the image."


@dataclass(frozen=True)
class EngineFacts:
    """What the later steps need to know about the engine that a job would use."""

    name: str
    device: str
    gpu_count: int
    can_score: bool


def check_versions() -> Finding:
    """Reports the versions of ctrforge, Python, the main libraries and the operating system."""
    versions = [f"ctrforge {__version__}", f"Python {platform.python_version()}"]
    for library in _LIBRARIES:
        if installed := next(iter(metadata.distributions(name=library)), None):
            versions.append(f"{library} {installed.version}")
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    return Finding("versions", "ok", f"{', '.join(versions)}; {system}")


def check_machine(settings: DoctorSettings, children: ChildRunner, steps: StepLog) -> EngineFacts | None:
    """Checks the driver and the engine in a child process, and adds the findings to `steps`.

    Returns None if the engine can't start.
    """
    chosen = {"engine": settings.engine, "device": settings.device, "gpus": settings.gpus}
    file = children.folder / "machine.jsonl"
    facts = None
    outcome = children.call(__name__, "inspect", json.dumps(chosen), file)
    lines = file.read_text().splitlines() if file.exists() else []
    for line in lines:
        entry = json.loads(line)
        if "facts" in entry:
            facts = EngineFacts(**entry["facts"])
        else:
            advice = entry.pop("needs_gpu", False) and docker_run.advice_for_a_missing_gpu()
            steps.add(Finding(**{**entry, "remedy": advice or entry["remedy"]}))
    if not outcome.succeeded:
        name = "engine's needs" if facts else "engine"
        steps.add(Finding(name, "failed", outcome.exit_description, REPORT_IT), outcome)
    return facts


def inspect() -> None:
    """Checks the driver and the engine, as the main function of `check_machine`'s child process.

    It writes a line of JSON for each finding, and one for the `EngineFacts`.
    """
    settings = EngineSettings(**json.loads(sys.argv[1]))
    with open(sys.argv[2], "w", buffering=1) as file:

        def write(entry: dict[str, object]) -> None:
            file.write(json.dumps(entry) + "\n")

        write(asdict(_check_driver(settings)))
        try:
            engine = choose_engine(settings)
        except CtrforgeError as error:
            finding = Finding.of_error("engine", "failed", error)
            write({**asdict(finding), "needs_gpu": isinstance(error, NoGpuError)})
            return
        write(asdict(Finding("engine", "ok", f"a job would use the {engine.name} engine ({engine.device})")))
        write({"facts": asdict(EngineFacts(engine.name, engine.device, engine.gpu_count, engine.can_score))})
        for finding in diagnose(settings, engine):
            write(asdict(finding))


def _check_driver(settings: EngineSettings) -> Finding:
    """Reports the CUDA version and the GPUs that NVIDIA's driver shows."""
    if settings.device == "cpu":
        return Finding("driver", "skipped", "--device cpu needs no GPU")
    if (version := cuda_driver.driver_version()) is None:
        return Finding("driver", "warning", "NVIDIA's driver was not found", _NO_GPU_REMEDY)
    driver = f"the driver supports CUDA {version[0]}.{version[1]}"
    if not (gpus := cuda_driver.gpus()):
        return Finding("driver", "warning", f"{driver}, but shows no GPU", _NO_GPU_REMEDY)
    kinds = (f"{gpus.count(gpu)} x {gpu} with {gpu.memory / 2**30:.0f} GiB" for gpu in dict.fromkeys(gpus))
    return Finding("driver", "ok", f"{driver}, and shows {' and '.join(kinds)}")
