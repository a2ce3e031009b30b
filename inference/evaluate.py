"""Runs `ctrforge evaluate` as `python -m inference.evaluate`."""

import sys
from types import ModuleType

from inference.commands.evaluate import command, evaluate


class _CallableModule(ModuleType):
    """A module that can be called as the function `evaluate`.

    Importing this module makes it replace the function as `inference.evaluate`, so calls must still work.
    """

    __call__ = staticmethod(evaluate)


if __name__ == "__main__":
    sys.exit(command.run(sys.argv[1:]))
sys.modules[__name__].__class__ = _CallableModule
