from pathlib import Path

import pytest

from toolkit.replay.sandbox.layer import _copy_file


def test_a_namespaces_file_is_left_out(tmp_path):
    _copy_file(Path("/proc/self/ns/net"), tmp_path / "net")
    assert list(tmp_path.iterdir()) == []


def test_another_failure_to_copy_is_raised(tmp_path):
    with pytest.raises(IsADirectoryError):
        _copy_file(tmp_path, tmp_path / "copy")
