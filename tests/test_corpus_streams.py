"""URLs and hub data sets, from a server on loopback that answers as the hub does."""

import gzip
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from data import corpus
from data.corpus import load_corpora
from data.tokenizer import Tokenizer
from vivace.errors import VivaceError

BYTES = Tokenizer()
COMMIT = "c" * 40
CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: train-*}
  - {split: validation, path: validation-*}
---
"""
TEXTS = [f"document {index:03} null \u2028 é" for index in range(240)]


def shard(texts):
    return gzip.compress("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode())


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200, headers=(), cut=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.rpartition("/")[2]
        listing = [
            {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()} for n, b in files.items()
        ]
        if "/datasets/" in path and "/datasets/some/text" not in path:
            self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        elif "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            self.answer([entry for entry in listing if entry["path"] in asked])
        elif path.endswith(f"/tree/{COMMIT}"):
            self.answer(listing)
        elif re.fullmatch(r"/api/datasets/some/text(/revision/\w+)?", path):
            self.answer({"id": "some/text", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})
        elif name not in files or "/api/" in path:
            self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
        elif self.command == "GET" and name in self.server.refused:
            self.answer({}, 403)
        else:
            self.server.fetched += [name] * (self.command == "GET")
            body, headers = files[name], {"ETag": hashlib.sha1(files[name]).hexdigest()}
            if self.server.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                self.answer(body[int(span[1]) : int(span[2] or len(body)) + 1], 206, headers)
            else:
                self.answer(body, 200, headers, self.server.cut)

    do_HEAD = do_POST = do_GET


@pytest.fixture
def server(tmp_path, monkeypatch):
    lookup = socket.getaddrinfo

    def loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            pytest.fail(f"{host} is not this test's server")
        return lookup(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("VIVACE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(corpus, "BATCH", 500)
    monkeypatch.setattr(corpus, "SAVE_SECONDS", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, server.refused, server.cut = {}, [], (), None
        server.ranges = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    config = pytest.importorskip("datasets").config
    from huggingface_hub import constants

    for owner, name, value in [
        (config, "HF_ENDPOINT", server.url),
        (config, "HF_DATASETS_CACHE", tmp_path / "datasets"),
        (config, "HF_HUB_OFFLINE", False),
        (config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        (config, "USE_PARQUET_EXPORT", False),
        (constants, "ENDPOINT", server.url),
        (constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"),
        (constants, "HF_HUB_CACHE", str(tmp_path / "hub")),
        (constants, "HF_HUB_OFFLINE", False),
        (constants, "HF_HUB_DISABLE_TELEMETRY", True),
        (constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True),
    ]:
        monkeypatch.setattr(owner, name, value)
    server.files = {f"train-{index}.json.gz": shard(TEXTS[25 * index : 25 * index + 25]) for index in range(8)}
    server.files |= {"validation-0.json.gz": shard(TEXTS[200:]), "README.md": CARD.encode()}
    return server


def texts_of(split):
    return [BYTES.decode(document) for document in split]


def test_a_hub_stream_that_breaks_resumes_exactly_and_is_then_read_offline(hub):
    for index in (3, 4, 7):
        hub.refused = (f"train-{index}.json.gz",)
        with pytest.raises(VivaceError, match=f"failed after row {25 * index}"):
            load_corpora("some/text:en", BYTES)
    hub.refused, hub.fetched = (), []
    corpora = load_corpora("some/text:en", BYTES)
    assert (texts_of(corpora.train), texts_of(corpora.val)) == (TEXTS[:200], TEXTS[200:])
    assert "train-7.json.gz" in hub.fetched
    assert not {f"train-{index}.json.gz" for index in range(1, 5)} & set(hub.fetched)
    hub.files = {}
    assert load_corpora("some/text:en", BYTES).fingerprint == corpora.fingerprint


def test_a_stream_is_fetched_only_as_far_as_the_run_needs(hub):
    size = len(TEXTS[0].encode()) + 1
    corpora = load_corpora("some/text:en", BYTES, stream_tokens=60 * size - 1, val_tokens=5 * size - 1)
    assert (texts_of(corpora.train), texts_of(corpora.val)) == (TEXTS[:60], TEXTS[200:205])
    assert "train-4.json.gz" not in hub.fetched
    assert "Only the first" in corpora.notes[0]


def test_a_mistyped_path_or_hub_name_says_both(hub):
    with pytest.raises(VivaceError, match="some/txet is no file or folder here, and the Hugging Face hub did not"):
        load_corpora("some/txet", BYTES)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.gz", "a.parquet"])
def test_a_url_gives_what_its_file_gives_and_a_dropped_connection_is_no_end(server, tmp_path, name):
    if name == "a.parquet":
        arrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(arrow.table({"text": TEXTS}), tmp_path / name)
    else:
        (tmp_path / name).write_bytes("\n".join(TEXTS).encode() if name == "a.txt" else shard(TEXTS))
    server.files[name] = (tmp_path / name).read_bytes()
    url, server.cut = f"{server.url}/{name}?download=1", len(server.files[name]) // 2
    server.ranges = False
    with pytest.raises(VivaceError, match="the connection dropped"):
        load_corpora(url, BYTES, lines=True)
    server.ranges = True  # now the rest can be asked for
    local = load_corpora(str(tmp_path / name), BYTES, lines=True)
    assert load_corpora(url, BYTES, lines=True).fingerprint == local.fingerprint
    assert sorted(texts_of(local.train) + texts_of(local.val)) == TEXTS
