"""--data on a real S3 server and on OpenSSH's SFTP."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from servers import *  # noqa: F403
from test_data_formats import assert_same, everything, load, small_shards  # noqa: F401
from test_data_urls import fresh_cache, write_pictures, write_text  # noqa: F401

from data.corpus import load_corpora
from data.tokenizer import Tokenizer
from vivace import Request
from vivace.loader import fetch_all
from vivace.machine import Machine
from vivace.storage import Store


@pytest.mark.real
@pytest.mark.parametrize("kind", ["s3", "sftp"])
def test_real_servers_give_the_same_data_and_may_go_away_for_a_while(kind, request, small_shards, monkeypatch):  # noqa: F811
    server = request.getfixturevalue(kind)
    write_pictures("pack"), write_pictures("tars"), write_text()
    for path in (path for name in ("d", "pack", "tars", "text") for path in Path(name).rglob("*") if path.is_file()):
        Store(server.url).upload(path, str(path))
    for name in ("d", "pack", "tars"):
        assert_same(load(f"{server.url}/{name}"), load("d"))
    assert load_corpora(f"{server.url}/text", Tokenizer()).fingerprint == load_corpora("text", Tokenizer()).fingerprint

    monkeypatch.setenv("VIVACE_CACHE_GB", "1e-9")
    val = load(f"{server.url}/pack").val
    asked, expected = [Request(np.arange(len(val)), val.plan)], everything(load("d").val)[0]
    if kind == "sftp":  # the S3 server takes too long to start again
        server.stop()
        (again := threading.Timer(0.5, server.start)).start()
        request.addfinalizer(again.join)
    for workers in (0, 1):
        (batch,) = fetch_all(val, asked, workers, Machine(torch.device("cpu")))
        assert batch["inputs"].tolist() == expected
