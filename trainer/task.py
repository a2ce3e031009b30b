"""`python -m trainer.task`, which is `ctrforge train`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ctrforge.cli import JSON_OPTION, Command
from ctrforge.flags import read_layers
from trainer.job import train
from trainer.planning.model_source import ModelSource, model_arguments
from trainer.settings import TrainSettings


class _TrainCommand(Command):
    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """The model's own arguments are flags too. However one is spelt, a flag overrides the config file."""
        own = {option.name: option for option in [*TrainSettings.options(), JSON_OPTION]}
        config, flags = read_layers([own["model"]], argv, self.prog, strict=False)
        source = ModelSource.find({**config, **flags}.get("model"))
        further = [option for option in source.options if option.name not in {*own, "config", "help"}]
        values: dict[str, Any] = {}
        arguments: dict[str, Any] = {}
        for layer in read_layers([*own.values(), *further], argv, self.prog, self.summary):
            values.update(
                {name: value for name, value in layer.items() if name in own and name != "dropout_rate"}
            )
            arguments.update(
                model_arguments({k: v for k, v in layer.items() if k != JSON_OPTION.name}, source)
            )
        return {**values, "model_args": arguments}

    def render(self, result: Mapping[str, Any]) -> str:
        return result.get("script") or super().render(result)


command = _TrainCommand("train", "Train a model and save it.", TrainSettings, train)

if __name__ == "__main__":
    sys.exit(command.run(sys.argv[1:]))
