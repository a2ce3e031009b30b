import itertools
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctrforge import ModelError, OutputError
from ctrforge.io.folder import Format, StoredFolder
from ctrforge.io.staging import check_writable, commit_together, replacing, replacing_together
from tests.support.helpers import ROOT, contents

FORMAT = Format("thing", 1, "manifest.json", ModelError)
OLD = {"a": "old a", "gone/b": "old b", "sub/c": "old c"}
NEW = {"a": "new a", "sub/c": "new c", "sub/d": "new d"}


class Crash(BaseException):
    pass


def write(root, files):
    with replacing(root, FORMAT) as staging:
        for name, text in files.items():
            (staging.path / name).parent.mkdir(exist_ok=True)
            (staging.path / name).write_text(text)
        staging.commit({})


def read(root):
    folder = StoredFolder.open(root, FORMAT)
    return {name: folder.verified(name).read_text() for name in folder.manifest["files"]}


def test_a_crash_at_any_move_leaves_the_old_or_the_new_content(tmp_path, monkeypatch):
    found = []
    for moves_allowed in itertools.count():
        root, moves, real_replace = tmp_path / str(moves_allowed), itertools.count(), os.replace
        write(root, OLD)
        (root / "notes.txt").write_text("the user's")

        def replace(source, target, moves=moves, allowed=moves_allowed, real=real_replace):
            assert os.path.isfile(source), "a bucket mount can't rename a folder atomically"
            if next(moves) == allowed:
                raise Crash
            real(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            try:
                write(root, NEW)
                break
            except Crash:
                found.append(read(root))
        write(root, {"e": "third"})
        assert sorted(os.listdir(root)) == ["e", "manifest.json", "notes.txt"]
    assert found == [OLD, NEW, NEW, NEW, NEW]
    assert set(contents(root)) == {*NEW, "manifest.json", "notes.txt"}


KILLED_WRITER = """
import itertools, os, pathlib, sys
from tests.ctrforge.test_store import write_pair
moves, replace = itertools.count(), os.replace
os.replace = lambda *paths: os._exit(9) if next(moves) == int(sys.argv[2]) else replace(*paths)
write_pair(pathlib.Path(sys.argv[1]), "new")
"""


def write_pair(parent, text):
    with replacing_together(parent, {"left": FORMAT, "right": FORMAT}) as stagings:
        for staging in stagings.values():
            (staging.path / "a").write_text(text)
        commit_together(stagings, {"left": {}, "right": {}})


@pytest.mark.parametrize(("moves", "expected"), list(enumerate(["old", "old", "new", "new", "new", "new"])))
@pytest.mark.slow
def test_siblings_change_together_when_their_writer_is_killed(moves, expected, tmp_path):
    write_pair(tmp_path, "old")
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path, str(moves)], cwd=ROOT).returncode == 9
    )
    assert read(tmp_path / "left") == read(tmp_path / "right") == {"a": expected}
    write_pair(tmp_path, "third")
    assert set(contents(tmp_path)) == {"left/a", "left/manifest.json", "right/a", "right/manifest.json"}


def test_writers_that_race_leave_one_of_their_versions_whole(tmp_path):
    versions = [{name: str(n) for name in "abcdef"} for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for _ in range(15):
            list(pool.map(write, [tmp_path] * 4, versions))
            assert read(tmp_path) in versions


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    with pytest.raises(OutputError, match="No space left"), replacing(tmp_path / "new/folder", FORMAT):
        raise OSError(28, "No space left on device")
    assert os.listdir(tmp_path) == []


def test_a_killed_writers_files_are_dropped_but_a_live_ones_stay(tmp_path):
    finished = subprocess.Popen([sys.executable, "-c", ""])
    finished.wait()
    dead, alive = (
        tmp_path / f".incoming-1-{pid}-{socket.gethostname()}" for pid in (finished.pid, os.getpid())
    )
    dead.mkdir()
    alive.mkdir()
    write(tmp_path, NEW)
    assert (dead.exists(), alive.exists()) == (False, True)


def test_a_writer_killed_while_it_probes_leaves_nothing_after_the_next(tmp_path):
    dying = "staging.mirror.publish = lambda file: os._exit(9); staging.check_writable(Path(sys.argv[1]))"
    imports = "import os, sys; from pathlib import Path; from ctrforge.io import staging"
    assert subprocess.run([sys.executable, "-c", f"{imports}; {dying}", tmp_path]).returncode == 9
    assert contents(tmp_path)
    check_writable(tmp_path)
    assert not contents(tmp_path)


def test_someone_elses_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(OutputError, match="would be lost"):
        write(tmp_path, NEW)
    assert contents(tmp_path) == {"manifest.json": b'{"name": "a web app"}'}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "version 2.*Upgrade"), ({"files": {"../outside": {"bytes": 1}}}, "damaged")],
)
def test_a_manifest_that_cant_be_trusted_is_refused(tmp_path, change, message):
    write(tmp_path, OLD)
    file = tmp_path / "manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **change}))
    with pytest.raises(ModelError, match=message):
        read(tmp_path)
