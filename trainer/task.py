"""`python -m trainer.task`, which is `ctrforge train`."""

import sys
from collections.abc import Sequence

from ctrforge.cli import Command
from ctrforge.flags import read_options
from ctrforge.settings import Option
from trainer.job import train
from trainer.model_source import ModelSource
from trainer.settings import TrainSettings


def _model_options(argv: Sequence[str]) -> list[Option]:
    own = {option.name: option for option in TrainSettings.options()}
    given = read_options([own["model"]], argv, "ctrforge train", strict=False)
    source = ModelSource.find(given.get("model", own["model"].default))
    return [option for option in source.options if option.name not in {*own, "config", "help", "json"}]


command = Command("train", "Train a model and save it.", TrainSettings, train, _model_options)

if __name__ == "__main__":
    sys.exit(command.run(sys.argv[1:]))
