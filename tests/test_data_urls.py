"""--data at a URL gives what the same files give on a disk."""

import os
import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from test_data_formats import assert_same, load, samples, small_shards, write_lmdb, write_tars  # noqa: F401
from toys import class_folders, run_module

from data import remote, scenes
from data.corpus import load_corpora
from data.pack import pack
from data.tokenizer import Tokenizer
from vivace import VivaceError
from vivace.recipe import Builtin

SECRETS = ("hunter2", "s3cr3t")


class Handler(SimpleHTTPRequestHandler):
    """A folder on the web, with byte ranges."""

    def log_message(self, *_):
        pass

    def list_directory(self, path):
        return super().list_directory(path) if self.server.lists else self.send_error(403)

    def do_GET(self):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.server.asked.append((self.path, bool(span)))
        if not span:
            return super().do_GET()
        if self.server.failures:
            self.server.failures -= 1
            return self.send_error(503)
        body = Path(self.translate_path(self.path)).read_bytes()[int(span[1]) : int(span[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIVACE_CACHE", str(tmp_path / "cache"))
    yield
    while remote.HELD:
        remote.HELD.popitem()[1].close()


@pytest.fixture
def web(tmp_path, monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.asked, server.lists, server.failures = [], True, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def cached_bytes():
    return sum(path.stat().st_size for path in Path("cache/remote").rglob("*") if path.is_file())


def write_pictures(kind):
    rows = samples(class_folders("d", each=10))
    if kind == "pack":
        pack("d", "pack")
    elif kind == "tars":
        write_tars("tars/%d.tar", rows)
    elif kind == "lmdb":
        write_lmdb("lmdb", [(f"{label}/{n:02}".encode(), content) for n, (content, label) in enumerate(rows)])


@pytest.mark.parametrize("kind", ["d", "pack", "tars", "lmdb"])
def test_pictures_on_the_web_are_fetched_once(web, kind, small_shards):  # noqa: F811
    write_pictures(kind)
    assert_same(load(f"{web.url}/{kind}"), load("d"))
    web.asked.clear()
    assert_same(load(f"{web.url}/{kind}/"), load("d"))
    assert not [path for path, _ in web.asked if path.endswith((".jpg", ".arrow", ".tar", ".mdb"))]


@pytest.mark.parametrize("name", ["pack", "tars/{0..3}.tar"])
def test_shards_larger_than_the_cache_are_read_in_place(web, name, small_shards, monkeypatch):  # noqa: F811
    write_pictures(kind := name.partition("/")[0])
    limit = 1.5 * max(path.stat().st_size for path in Path(kind).iterdir())
    monkeypatch.setenv("VIVACE_CACHE_GB", str(limit / 1e9))
    web.lists, web.failures = False, 1
    found = load(f"{web.url}/{name}")
    assert "fetched whenever it is used" in found.notes.pop(0)
    assert_same(found, load("d"))
    assert cached_bytes() <= limit and sum(is_range for _, is_range in web.asked) == 21


def write_text():
    for number in range(12):
        path = Path("text/all", "val" if number > 9 else "train", f"{number}.txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"This is document {number}. " * 40)
    Path("text/all/train/._0.txt").write_bytes(b"\xff")


@pytest.mark.parametrize("limit", [1e9, 3000])
def test_text_in_a_store_is_the_same_text_whatever_the_cache_takes(web, limit, monkeypatch):
    write_text()
    monkeypatch.setenv("VIVACE_CACHE_GB", str(limit / 1e9))
    local = load_corpora("text", Tokenizer()).fingerprint
    assert load_corpora(f"{web.url}/text", Tokenizer()).fingerprint == local and cached_bytes() <= limit
    Path("text/all/train/0.txt").write_text("Changed.")
    assert (
        local
        != load_corpora(f"{web.url}/text", Tokenizer()).fingerprint
        == load_corpora("text", Tokenizer()).fingerprint
    )


def test_one_text_file_in_a_store_is_trained_on_whatever_its_name(tmp_path):
    Path("test.txt").write_text("Some words. " * 100)
    found = load_corpora(f"file://{tmp_path}/test.txt", Tokenizer())
    assert found.fingerprint == load_corpora("test.txt", Tokenizer()).fingerprint


@pytest.mark.parametrize("name", ["none.txt?sig=s3cr3t", "bad.jsonl?sig=s3cr3t", "none/?sig=s3cr3t", "bad.jsonl"])
@pytest.mark.parametrize("read", [load, lambda url: load_corpora(url, Tokenizer())])
def test_no_error_holds_a_credential(web, name, read):
    Path("bad.jsonl").write_text("{")
    url = f"{web.url}/{name}" if "?" in name else f"{web.url}/{name}".replace("//", "//me:hunter2@")
    with pytest.raises(VivaceError) as caught:
        read(url)
    assert not any(secret in str(caught.value) for secret in SECRETS)


def write_for(recipe):
    if recipe == "convnet_mnist":
        os.mkdir("d")
        for split in ("train", "t10k"):
            Path(f"d/{split}-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 4, 0, 1, 0, 1]))
            head = np.array([0x803, 4, 28, 28], ">u4").tobytes()
            Path(f"d/{split}-images-idx3-ubyte").write_bytes(head + np.random.default_rng(0).bytes(4 * 784))
    elif recipe == "bert_glue":
        os.mkdir("d")
        Path("d/train.csv").write_text("text,label\n" + "".join(f"text {n},{n % 2}\n" for n in range(20)))
    elif recipe in ("gpt2_openwebtext", "bert_c4", "char_rnn_shakespeare"):
        write_text(), os.rename("text", "d")
    else:
        shutil.copytree(scenes.folder_of(Builtin.SMOKE), "d")


@pytest.mark.parametrize(
    "name",
    ["convnet_mnist", "bert_glue", "gpt2_openwebtext", "bert_c4", "deeplabv3_ade20k", "unet_brats", "detection_coco"],
)
def test_every_kind_of_recipe_reads_a_url(web, name):
    from vivace import lookup
    from vivace.rules import Rules

    def read(source):
        rules = Rules(recipe)
        rules.before_data(source)
        data = rules.recipe.load_data(source)
        return data.fingerprint, data.info, rules.recipe

    write_for(name)
    rules = Rules(lookup.find(name))
    rules.before_data(Builtin.SMOKE)
    recipe = rules.recipe
    assert read(f"{web.url}/d".replace("//", "//me:hunter2@")) == read("d")


@pytest.mark.real
def test_a_run_on_a_url_keeps_no_credential(web, small_shards, capfd):  # noqa: F811
    write_pictures("pack")
    web.lists = False
    url = f"{web.url}/pack?sig=s3cr3t".replace("//", "//me:hunter2@")
    assert run_module("recipes.convnet_mnist", "--data", url, "--duration", "2ba", "--out", "run") == 0
    written = [path for folder in ("run", "cache") for path in Path(folder).rglob("*") if path.is_file()]
    kept = repr((capfd.readouterr(), written)).encode() + b"".join(map(Path.read_bytes, written))
    assert not any(secret.encode() in kept for secret in SECRETS)


def test_two_queries_are_two_files_to_the_cache(web):
    from vivace.storage import Store

    Path("export.csv").write_text("a")
    first, second = (Store(f"{web.url}/export.csv?id={name}").stat() for name in "AB")
    assert first.size == second.size
    assert first != second
