import pytest

from ctrforge.compat.limits import warn_once


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    warn_once.cache_clear()
    monkeypatch.chdir(tmp_path)
