"""The container image's entrypoint: the trainer, unless the first argument names another command."""

import signal
import sys


def main() -> None:
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # Imported after the handler is set, because importing takes a while.
    from ctrforge import cli
    from ctrforge.container.default_data import with_default_data
    from ctrforge.errors import CtrforgeError
    from ctrforge.runtime import docker_run

    words = sys.argv[1:]
    docker_run.remember_arguments(words)
    first = words[0] if words else "train"
    names_another_command = first != "train" and not first.startswith("-")
    if names_another_command or first == "--version":
        sys.exit(cli.main(words, owns_process=True))
    try:
        flags = with_default_data(words[1:] if first == "train" else words)
    except CtrforgeError as error:
        sys.exit(cli.report(error))
    sys.exit(cli.main(["train", *flags], owns_process=True))
