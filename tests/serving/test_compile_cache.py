import json
import os
import time

import pytest

from serving.engines.vllm.compile_cache import CompileCache


@pytest.fixture
def cache(tmp_path):
    """Holds an archive named `a`, with a kernel and its list of files as Triton writes them."""
    (folder := tmp_path / "first" / "triton" / "KEY").mkdir(parents=True)
    (folder / "kernel.cubin").write_bytes(b"code")
    (folder / "__grp__kernel.json").write_text(
        json.dumps({"child_paths": {"kernel.cubin": str(folder / "kernel.cubin")}})
    )
    (tmp_path / "first" / "gpu_p2p_access_cache_for_0,1.json").write_text("{}")
    made = CompileCache(tmp_path / "archives", "key")
    assert made.save("a", tmp_path / "first")
    return made


def test_an_archive_works_in_another_folder_and_has_nothing_of_its_machine(cache, tmp_path):
    root = tmp_path / "sécond"
    assert cache.restore("a", root)
    listed = json.loads((root / "triton/KEY/__grp__kernel.json").read_text())["child_paths"]
    assert listed == {"kernel.cubin": str(root / "triton/KEY/kernel.cubin")}
    assert sorted(path.name for path in root.rglob("*") if path.is_file()) == ["__grp__kernel.json", "kernel.cubin"]


@pytest.mark.parametrize("fault", ["absent", "empty", "cut off", "changed", "another key", "another name", "a folder"])
def test_an_archive_that_no_engine_wrote_so_is_never_unpacked(cache, tmp_path, fault):
    data, path = (cache.folder / "a").read_bytes(), cache.folder / "b"
    if fault == "another key":
        CompileCache(cache.folder, "guess").save("b", tmp_path / "first")
    elif fault == "a folder":
        path.mkdir()
    elif fault != "absent":
        cache.save("b", tmp_path / "first")
        own = path.read_bytes()
        path.write_bytes({"empty": b"", "cut off": own[:-9], "changed": own + b"\0", "another name": data}[fault])
    assert not cache.restore("b", tmp_path / "second") and not (tmp_path / "second").exists()


def test_an_archive_expires_even_if_it_is_copied_anew(cache, tmp_path, monkeypatch):
    later = time.time() + 15 * 86_400
    cache.save("b", tmp_path / "first")
    os.utime(cache.folder / "b", (later, later))
    monkeypatch.setattr(time, "time", lambda: later)
    assert not cache.restore("b", tmp_path / "second")
    assert [path.name for path in cache.folder.iterdir()] == ["b"]


def test_a_cache_that_cannot_be_written_costs_nothing_else(cache, tmp_path):
    assert not CompileCache(cache.folder / "a" / "below").save("b", tmp_path / "first")
