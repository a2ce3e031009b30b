"""A process that was forked from a warm parent looks like a new one to whoever started it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from ctrforge.runtime.processes import python_command

CHILD = """
import json, os, sys

def main():
    facts = [os.getppid(), os.getcwd(), os.environ["WORD"], sys.argv[1:], input(), "torch" in sys.modules]
    print(json.dumps(facts), flush=True)
    sys.exit(input())
"""


@pytest.mark.slow
@pytest.mark.parametrize("code", [1, -signal.SIGTERM])
def test_a_child_has_its_own_parent_folder_variables_streams_and_exit_code(
    code, tmp_path, monkeypatch, request
):
    (tmp_path / "child.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    command = [*python_command("child", "main"), "flag"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    is_warm = sys.platform == "linux" and not request.config.getoption("--cold-starts")
    with subprocess.Popen(
        command, cwd=tmp_path, env={**os.environ, "WORD": "x"}, text=True, **pipes
    ) as child:
        print("first", file=child.stdin, flush=True)
        assert json.loads(child.stdout.readline()) == [
            os.getpid(),
            str(tmp_path),
            "x",
            ["flag"],
            "first",
            is_warm,
        ]
        if code < 0:
            child.terminate()
        assert child.communicate("last\n") == ("", "last\n" if code > 0 else "")
    assert child.returncode == code
