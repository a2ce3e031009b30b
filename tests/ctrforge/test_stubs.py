"""The stubs that type checkers read agree with the settings."""

import pytest

from tools.write_stubs import COMMAND, PACKAGES, stub_file, stub_text


@pytest.mark.parametrize("package", PACKAGES)
def test_the_stub_is_up_to_date(package):
    assert stub_file(package).read_text() == stub_text(package), f"The stub is out of date. Run `{COMMAND}`."
