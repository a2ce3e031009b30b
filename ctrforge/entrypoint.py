"""The image's entrypoint: the trainer, unless the first argument names another command."""

import signal
import sys


def main() -> None:
    # A container's first process ignores any signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    from ctrforge import cli

    words = sys.argv[1:] or ["--help"]
    is_for_trainer = words[0].startswith("-") and words[0] != "--version"
    sys.exit(cli.main(["train", *words] if is_for_trainer else words, owns_process=True))
