from pathlib import Path
from types import SimpleNamespace

import pytest

from toolkit.replay.sandbox.layer import _copy_file
from toolkit.replay.sandbox.paths import KnownPaths

from harness import ROOT


def test_a_namespaces_file_is_left_out(tmp_path):
    _copy_file(Path("/proc/self/ns/net"), tmp_path / "net")
    assert list(tmp_path.iterdir()) == []


def test_another_failure_to_copy_is_raised(tmp_path):
    with pytest.raises(IsADirectoryError):
        _copy_file(tmp_path, tmp_path / "copy")


def test_the_paths_in_toolkits_own_code_are_not_searched_where_its_checkout_is_the_project():
    sources = {ROOT / "toolkit/places.py": b'"~/.private"', ROOT / "export.py": b'"../beside"'}
    known = KnownPaths.of(SimpleNamespace(argv=[], config={}), {}, SimpleNamespace(project=ROOT, sources=sources.items))
    assert known.named == [ROOT.with_name("beside")]
