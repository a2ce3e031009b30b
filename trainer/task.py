"""The `ctrforge train` command, which also runs as `python -m trainer.task`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ctrforge.cli import JSON_OPTION, Command
from ctrforge.flags import read_layers
from trainer.job import train
from trainer.planning.model_source import ModelSource, model_arguments
from trainer.settings import TrainSettings


class _TrainCommand(Command):
    """A command whose flags are the trainer's settings and the chosen model function's arguments."""

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        """Parses a command line into the arguments of `train`, with the model's in `model_args`.

        A flag overrides the config file, whichever of its spellings each of the two uses.
        """
        model_option = next(option for option in TrainSettings.options() if option.name == "model")
        # The model must be known first, because it decides which other flags exist.
        config, flags = read_layers([model_option], argv, self.prog, strict=False)
        source = ModelSource.find({**config, **flags}.get("model"))
        trainer_options = {option.name: option for option in [*source.trainer_options, JSON_OPTION]}
        model_options = [
            replace(option, group=f"Arguments of the model {source.name}")
            for option in source.options
            if option.name not in {*trainer_options, "config", "help"}
        ]
        values: dict[str, Any] = {}
        arguments: dict[str, Any] = {}
        for layer in self.read_layers([*trainer_options.values(), *model_options], argv):
            for name, value in layer.items():
                if name in trainer_options and name != "dropout_rate":
                    values[name] = value
            layer.pop(JSON_OPTION.name, None)
            arguments.update(model_arguments(layer, source))
        return {**values, "model_args": arguments}

    def render(self, result: Mapping[str, Any]) -> str:
        return result.get("script") or super().render(result)


command = _TrainCommand(
    "train",
    "Train a model and save it.",
    TrainSettings,
    train,
    example="ctrforge train -t data/train -v data/valid --model dlrm --model_dir model",
)

if __name__ == "__main__":
    sys.exit(command.run(sys.argv[1:]))
