"""`python -m inference.evaluate`, which is `ctrforge evaluate`."""

import sys
from types import ModuleType

from inference.commands.evaluate import command, evaluate


class _AlsoTheFunction(ModuleType):
    """Once imported, this module takes the function's place as `inference.evaluate`."""

    __call__ = staticmethod(evaluate)


if __name__ == "__main__":
    sys.exit(command.run(sys.argv[1:]))
sys.modules[__name__].__class__ = _AlsoTheFunction
