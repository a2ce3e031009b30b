"""The settings of `ctrforge auto`: its own, those of preprocessing, and those that choose an engine."""

import importlib.util
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from ctrforge.engines.settings import EngineSettings
from ctrforge.errors import SettingsError
from ctrforge.runtime.environment import vertex_folder
from ctrforge.settings import Option, setting
from preprocess.settings import PreprocessSettings

# The settings of preprocessing that the search decides, or that contradict it.
_NOT_OFFERED = {
    "extend",
    "output",
    "output_files",
    "shuffle",
    "valid_negatives",
    "nvtabular_python",
    "part_mem_fraction",
    "device_limit_frac",
    "device_pool_frac",
}
_search = partial(setting, group="Search")


@dataclass(frozen=True, kw_only=True)
class AutoSettings(PreprocessSettings, EngineSettings):
    """The flags of `ctrforge auto`, which are also the arguments of `auto()`."""

    model_dir: str | None = _search(
        None,
        metavar="DIR",
        help="folder in which to save the model, with the report in auto/ (default: $AIP_MODEL_DIR)",
    )
    time_limit: float | None = _search(
        None,
        metavar="SECONDS",
        help="time within which to end with the best model so far (default: until nothing is left to try)",
        minimum=1,
    )
    restart: bool = _search(False, help="discard an earlier search in --model_dir, and start again")
    seed: int = _search(0, help="random seed of the split, the shuffle, the folds and training", minimum=0)
    engine: Literal["auto", "hugectr", "embedded"] = setting(  # type: ignore[assignment]
        "auto",
        group="Engine",
        help="the engine to train on; auto takes the embedded one if PyTorch is installed",
    )
    output: str = setting("", help="")

    @classmethod
    def options(cls) -> list[Option]:
        return [option for option in super().options() if option.name not in _NOT_OFFERED]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.train:
            raise SettingsError("--train must be given. See --help.")
        if not self.model_location:
            raise SettingsError("--model_dir must be given. See --help.")
        if self.preset == "ncf" or len(self.label) > 1:
            raise SettingsError(
                "auto predicts one label, and does not rank.",
                "Use `ctrforge preprocess` and `ctrforge train`.",
            )

    @property
    def model_location(self) -> str:
        """The path or gs:// URL of the model's folder, with the default filled in."""
        return self.model_dir or vertex_folder("model_dir") or ""

    def for_preprocessing(self) -> dict[str, Any]:
        """The given settings that are arguments of `preprocess`."""
        return {name: value for name, value in self._given(PreprocessSettings).items() if name != "engine"}

    def for_engine(self) -> dict[str, Any]:
        """The given settings that choose the engine and its devices."""
        is_hugectr = self.engine == "hugectr" or (
            self.engine == "auto" and not importlib.util.find_spec("torch")
        )
        return {**self._given(EngineSettings), "engine": "hugectr" if is_hugectr else "embedded"}

    def _given(self, settings: type) -> dict[str, Any]:
        names = {field.name for field in fields(settings)}
        values = ((option, getattr(self, option.name)) for option in self.options() if option.name in names)
        return {option.name: value for option, value in values if value != option.default}
