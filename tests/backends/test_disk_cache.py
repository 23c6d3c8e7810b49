import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import opreg
from opreg.backends.disk_cache import DiskCache, package_digest
from opreg.compiler import kernels


def test_round_trips_any_key(tmp_path):
    cache = DiskCache(tmp_path / "new")
    assert (cache.get("a"), cache.usage(), cache.writable()) == (None, (0, 0), True)
    stored = {"": b"", "../up": b"1", "\0\ud800" * 500: b"22"}
    for key, data in stored.items():
        cache.put(key, data)
    assert {key: cache.get(key) for key in stored} == stored
    assert cache.usage() == (3, sum(p.stat().st_size for p in cache.directory.glob("*.opreg")))
    assert os.listdir(tmp_path) == ["new"]


def test_default_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path))
    assert DiskCache.default().directory == tmp_path
    monkeypatch.delenv("OPREG_CACHE_DIR")
    assert "opreg" in DiskCache.default().directory.parts


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"!"])
def test_damage_is_a_miss_until_rewritten(tmp_path, damage):
    cache = DiskCache(tmp_path)
    cache.put("a", b"kernel")
    (path,) = tmp_path.glob("*.opreg")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("a") is None
    cache.put("a", b"kernel")
    assert cache.get("a") == b"kernel"


def test_an_entry_under_another_name_is_a_miss(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("a", b"1")
    cache.put("b", b"2")
    first, second = tmp_path.glob("*.opreg")
    first.replace(second)
    assert (cache.get("a"), cache.get("b")) == (None, None)


def test_uncreatable_folder_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache")
    cache.put("a", b"1")
    assert (cache.get("a"), cache.usage(), cache.writable()) == (None, (0, 0), False)


def test_read_only_folder_still_serves(tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError

    cache = DiskCache(tmp_path)
    cache.put("a", b"1")
    # Permission bits would not stop root.
    monkeypatch.setattr("os.utime", refuse)
    cache.put("b", b"2")
    assert (cache.get("a"), cache.get("b")) == (b"1", None)
    assert not list(tmp_path.glob("*.opreg-tmp"))


def test_stays_bounded_and_evicts_only_its_own_least_recently_used(tmp_path):
    foreign, stale, fresh = (
        tmp_path / name
        for name in ("notes.opreg", "0" * 32 + ".opreg-tmp", "1" * 32 + ".opreg-tmp")
    )
    for path in (foreign, stale, fresh):
        path.touch()
    for path in (foreign, stale):
        os.utime(path, (0, 0))
    for n in range(100):
        cache = DiskCache(tmp_path, max_bytes=20_000)
        cache.put(str(n), bytes(700))
        assert cache.get("0") == bytes(700)
        assert cache.usage()[1] <= 20_000
    cache.put("too large", bytes(20_000))
    assert (cache.get("1"), cache.get("too large"), cache.get("90")) == (None, None, bytes(700))
    assert (foreign.exists(), stale.exists(), fresh.exists()) == (True, False, True)


def test_seldom_scans(tmp_path, monkeypatch):
    scans, listdir = [], os.listdir
    monkeypatch.setattr("os.listdir", lambda path: scans.append(path) or listdir(path))
    DiskCache(tmp_path).put("first", b"")
    assert scans
    scans.clear()
    for n in range(50):
        DiskCache(tmp_path).put(str(n), bytes(1000))
    assert not scans


def test_threads_never_see_a_partial_entry(tmp_path):
    cache, values = DiskCache(tmp_path), [bytes([n]) * 100_000 for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        seen = set(pool.map(lambda data: cache.put("a", data) or cache.get("a"), values))
    assert seen <= set(values)


def test_forked_processes_never_see_a_partial_entry(tmp_path):
    script = """
import os, sys
from opreg.backends.disk_cache import DiskCache
cache = DiskCache(sys.argv[1])
cache.put("a", b"")
child = os.fork()
for _ in range(100):
    cache.put("a", bytes([child == 0]) * 100_000)
    assert cache.get("a") in (b"\\0" * 100_000, b"\\1" * 100_000)
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)


@pytest.fixture
def edit_package(tmp_path, monkeypatch):
    """Return a function that adds to a file of a stand-in for opreg, and gives the new digest."""

    def edit(name):
        path = tmp_path / "opreg" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write("#")
        package_digest.cache_clear()
        return package_digest()

    monkeypatch.setattr(opreg, "__file__", str(tmp_path / "opreg/__init__.py"))
    yield edit
    package_digest.cache_clear()


def test_the_digest_covers_every_file_but_bytecode(edit_package):
    names = ["dtypes.py", "new/folder/a.py", "a/b.ll", "a/b.cuh", "a/b.cpp", "a/b.h"] * 2
    digests = [edit_package(name) for name in names]
    assert len(set(digests)) == len(names)
    assert edit_package("a/__pycache__/b.pyc") == digests[-1]


@pytest.mark.parametrize(
    ("target", "again"),
    [("llvm", True), (opreg.Target("cuda", arch="sm_90"), False)],  # a cubin goes by its source
    ids=str,
)
def test_what_is_compiled_again_once_opreg_changes(
    edit_package, tmp_path, monkeypatch, target, again
):
    def entries():
        kernels._recent.clear()
        opreg.compile(lambda x: x * 3, opreg.Spec((5,)), target=target)
        return DiskCache.default().usage()[0]

    monkeypatch.setenv("OPREG_CACHE_DIR", str(tmp_path / "cache"))
    before = entries()
    assert entries() == before
    edit_package("schedules/machine.py")
    assert (entries() > before) == again
