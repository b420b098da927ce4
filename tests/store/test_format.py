"""The store's format and its lease, on obstore's own store in memory, so that these need no server."""

import os
import random
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from obstore.store import MemoryStore

from toolkit.config.paths import Url, typed_place
from toolkit.errors import ToolkitError
from toolkit.record.find import find_run, folder_for
from toolkit.record.folder import FolderLost, RunFolder
from toolkit.store import client, head, pieces, upload
from toolkit.store.client import Client, Unreachable
from toolkit.store.head import Head, Lease
from toolkit.store.pieces import PIECES, File, Link, decode, encode, key_of, new_name, pieces_in

from harness import files_of, show
from stores import listing_of, new_url

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def in_memory(monkeypatch, tmp_path):
    bucket = MemoryStore()
    monkeypatch.setattr(client, "_connect", lambda url, settings: (bucket, bucket))
    monkeypatch.chdir(tmp_path)


def record_of(folder):
    return {name: content for name, content in files_of(folder).items() if not name.startswith(".toolkit")}


def store(url, source, change=lambda path: None):
    folder = folder_for(url)
    with folder.owned():
        if source:
            shutil.copytree(source, folder.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".toolkit*"))
        change(folder.path)
    return folder.path


names = st.text("ab. é\n\udc80%", min_size=1, max_size=3).filter(lambda name: name.strip("."))
trees = st.recursive(st.binary(max_size=40), lambda inner: st.dictionaries(names, inner, max_size=3), max_leaves=6)


def write_tree(path, tree):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir()
    for name, inner in tree.items():
        write_tree(path / name, inner)


@settings(seeded, max_examples=10)
@given(st.lists(st.dictionaries(names, trees, max_size=3), min_size=1, max_size=3), st.integers(0, 9))
def test_any_files_come_back_as_they_were_and_nothing_else_stays(short_reference, monkeypatch, versions, seed):
    monkeypatch.setattr(upload, "piece_size", lambda size: 16 if size <= 40 else 2**20)
    url, choose = new_url(), random.Random(seed)
    for number, tree in enumerate(versions):

        def change(path, tree=tree):
            shutil.rmtree(path / "output")
            write_tree(path / "output", tree)

        written = record_of(local := store(url, short_reference if number == 0 else None, change))
        if choose.random() < 0.5:
            shutil.rmtree(local)
        reader = find_run(url)
        assert files_of(reader.output) == {
            name[7:]: each for name, each in written.items() if name.startswith("output/")
        }
    reader.copy_to(copy := local.with_name(f"{local.name}-copy"))
    whole = record_of(short_reference) | written  # a new machine leaves the older checkpoints in the store
    assert record_of(copy) == {name: each for name, each in whole.items() if "__pycache__" not in name}
    assert set(Client(url).names_below(PIECES)) == {
        *pieces_in(listing_of(url).values()),
        *Head.read(Client(url))[0].listing,
    }


def test_links_empty_folders_and_programs_are_kept(short_reference, tmp_path):
    def change(path):
        (path / "output/empty").mkdir()
        (path / "output/latest").symlink_to("empty")
        (path / "output/data").symlink_to(tmp_path)
        (path / "output/run.sh").touch(0o755)

    shutil.rmtree(store(url := new_url(), short_reference, change))
    output = find_run(url).output
    assert ((output / "latest").resolve(), (output / "data").readlink()) == (output / "empty", tmp_path)
    assert (output / "empty").is_dir()
    assert os.access(output / "run.sh", os.X_OK)
    assert not any(name.startswith("output/data/") for name in listing_of(url))


def test_an_upload_begins_again_if_data_json_is_rewritten_under_it(short_reference, tmp_path, monkeypatch):
    """Its additions are deleted then, and the store would have neither them nor the new file."""
    folder, walk = RunFolder(shutil.copytree(short_reference, tmp_path / "run")), upload._walk

    def walk_and_rewrite(*arguments):
        yield from walk(*arguments)
        folder.data_hashes.write_text("{} ")

    monkeypatch.setattr(upload, "_walk", walk_and_rewrite)
    with pytest.raises(upload.Overtaken):
        upload.Uploader(Client(new_url()), None, folder, print).upload()


@pytest.mark.parametrize("name", ["/etc/x", "../x", "a/../../x", "link/x", "file/x", "a//x", "", "a/."])
def test_a_listing_cannot_lead_out_of_its_folder(name):
    file = File((new_name(key_of(b"x")),))
    sound = {"a": None, "a/b": file, "file": file, "link": Link("/etc")}
    assert decode(encode(sound)) == sound
    with pytest.raises(ValueError, match="it names"):
        decode(encode(sound | {name: file}))


def test_a_checkpoint_counts_only_once_all_of_it_has_arrived(short_reference, monkeypatch):
    """Each state that the store goes through is a sound run, and an outage only delays the next."""
    url, put, choose, steps = new_url(), Client.put, random.Random(0), []

    def unsteady(self, name, content):
        listing = listing_of(url)
        assert set(pieces_in(listing.values())) <= set(self.names_below(PIECES))
        steps.append(upload.newest_step(listing))
        if choose.random() < 0.02:
            raise Unreachable(url, "the store does not answer", "")
        put(self, name, content)

    monkeypatch.setattr(Client, "put", unsteady)
    monkeypatch.setattr(pieces, "REQUESTS_AT_ONCE", 1)
    store(url, short_reference)
    assert steps[0] is None
    assert show(url)["digest"] == show(short_reference)["digest"]
    assert show(url)["checkpoints"] == show(short_reference)["checkpoints"]


def test_a_writer_that_was_taken_over_commits_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "LONGEST_SILENCE", 0)
    old, new = (Lease(Client(url), tmp_path) for url in [new_url()] * 2)
    old.take(None)
    old.commit(first := (new_name(key_of(b"1")),))
    assert new.take(None).listing == first
    with pytest.raises(FolderLost, match="took over"):
        old.commit((new_name(key_of(b"2")),))
    new.give_back()
    with pytest.raises(FolderLost, match="took over"):
        old.give_back()
    assert Head.read(old._client)[0].listing == first


def test_a_write_whose_answer_was_lost_does_not_lose_the_lease(tmp_path, monkeypatch):
    lease, swap = Lease(Client(url := new_url()), tmp_path), Client.swap
    lease.take(None)

    def unanswered(*arguments):
        swap(*arguments)
        raise Unreachable(url, "the store does not answer", "")

    with monkeypatch.context() as patch, pytest.raises(Unreachable):
        patch.setattr(Client, "swap", unanswered)
        lease.commit((new_name(key_of(b"1")),))
    lease.commit(second := (new_name(key_of(b"2")),))
    assert Head.read(Client(url))[0].listing == second


@pytest.mark.parametrize("ignores", ["create", "update"])
def test_a_store_that_ignores_conditions_is_refused(tmp_path, monkeypatch, ignores):
    swap = Client.swap

    def careless(self, name, content, expected):
        if (expected is None) == (ignores == "create"):
            expected = (found := self.get(name)) and found.version
        return swap(self, name, content, expected)

    monkeypatch.setattr(Client, "swap", careless)
    with pytest.raises(ToolkitError, match="does not honour conditional writes"):
        Lease(Client(url := new_url()), tmp_path).take(None)
    assert Client(url).children() == ([], [])


def test_urls_as_they_are_typed():
    for text in ("s3://b/a/c", "S3://b/a/c/", "s3://b//a/c"):
        assert typed_place(text) == Url("s3://b/a/c")
    for text in ("s3://", "s3:///a", "gs://b/../a", "az://b/a\n", "s3://b/" + "a" * 1000, "s3a://b/a"):
        with pytest.raises(ToolkitError):
            typed_place(text)
    for text in ("s3://key:hunter2@b/a", "az://b/a?sig=hunter2"):
        with pytest.raises(ToolkitError) as refusal:
            typed_place(text)
        assert "hunter2" not in str(refusal.value)
