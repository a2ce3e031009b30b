"""The image's entrypoint: the trainer, unless the first argument names another command."""

import signal
import sys


def main() -> None:
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    from ctrforge import cli
    from ctrforge.container.default_data import with_default_data
    from ctrforge.errors import CtrforgeError
    from ctrforge.runtime import docker_run

    words = sys.argv[1:]
    docker_run.remember_arguments(words)
    if words and (words[0] == "--version" or (not words[0].startswith("-") and words[0] != "train")):
        sys.exit(cli.main(words, owns_process=True))
    try:
        flags = with_default_data(words[1:] if words[:1] == ["train"] else words)
    except CtrforgeError as error:
        sys.exit(cli.report(error))
    sys.exit(cli.main(["train", *flags], owns_process=True))
