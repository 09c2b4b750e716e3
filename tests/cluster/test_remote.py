"""Runs at a URL: on real S3 and SFTP servers, and through fsspec's local files where no server is needed."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cluster_kit import HERE, Text, environment, fit, fit_until, losses, read
from hypothesis import given
from hypothesis import strategies as st
from servers import *  # noqa: F403
from servers import SECRET
from toys import Crash, same_weights, saved_weights

import vivace
from vivace.storage import Entry, Missing, Store, Unreachable
from vivace.urls import redact

SERVERS = [pytest.param(name, marks=pytest.mark.real) for name in ("s3", "sftp")]


class Files:
    @property
    def url(self):
        return f"file://{Path('store').absolute()}"


@pytest.fixture
def server(request):
    return Files() if request.param == "file" else request.getfixturevalue(request.param)


@pytest.fixture
def new_machine(monkeypatch, tmp_path):
    def move():
        monkeypatch.setenv("VIVACE_CACHE", str(tmp_path / f"cache{len(list(tmp_path.glob('cache*')))}"))

    move()
    return move


def assert_as_left_alone(url):
    fit(Text(), "alone")
    with Store(url).mirrored() as run:
        assert same_weights(saved_weights(run), saved_weights("alone"))
        assert losses(run) == losses("alone")
        assert read(run / "result.json")["best"] == read("alone/result.json")["best"]


@pytest.mark.parametrize("server", ["file", *SERVERS], indirect=True)
def test_a_new_machine_resumes_loads_and_scores_from_the_url_alone(server, new_machine, capsys):
    with pytest.raises(InterruptedError):
        fit(Text(), server.url, checkpoint_every="2ba", callbacks=[Crash(2)])
    new_machine()
    fit_until(5, Text(), server.url, quiet=False)
    assert "Resuming from step 2" in capsys.readouterr().out
    new_machine()
    assert fit(Text(), server.url).folder == server.url
    assert not list(Path(os.environ["VIVACE_CACHE"], "runs").iterdir())
    saved = [f"checkpoints/{name}.safetensors" for name in ("best", "step-00000005", "step-00000006")]
    assert list(Store(server.url).list("checkpoints")) == saved
    assert_as_left_alone(server.url)

    new_machine()
    assert same_weights(vivace.load(server.url, recipe=Text()).state_dict(), saved_weights("alone"))
    scores = vivace.evaluate(server.url, "toy", recipe=Text(), device="cpu")["metrics"]
    assert scores == pytest.approx(read("alone/result.json")["metrics"])
    assert same_weights(fit(Text(), server.url).model.state_dict(), saved_weights("alone"))  # it has finished
    with pytest.raises(vivace.VivaceError, match=r"holds another run: lr is 0\.01 there"):
        fit(Text(lr=0.5), server.url)


@pytest.mark.parametrize("server", SERVERS, indirect=True)
def test_training_goes_on_while_the_store_is_away_and_nothing_is_lost(server, new_machine):
    class Outage(vivace.Callback):
        def on_step(self, step, progress):
            if step == 2:
                server.stop()
            if step == 6:
                threading.Timer(1, server.start).start()

    fit(Text(), server.url, checkpoint_every="1ba", callbacks=[Outage()])
    assert_as_left_alone(server.url)


@pytest.mark.parametrize("server", SERVERS[1:], indirect=True)
def test_what_a_store_that_stays_away_lacks_is_sent_by_the_next_start(server, new_machine, monkeypatch, capsys):
    class Outage(vivace.Callback):
        def on_step(self, step, progress):
            server.stop()

    with monkeypatch.context() as patch, pytest.raises(Unreachable, match="run the same command on this computer"):
        patch.setenv("VIVACE_STORE_PATIENCE", "0")
        fit(Text(), server.url, callbacks=[Outage()])
    server.start()
    fit(Text(), server.url, quiet=False)
    assert "Resuming from step 6" in capsys.readouterr().out
    assert_as_left_alone(server.url)


@pytest.mark.parametrize("server", SERVERS[:1], indirect=True)
def test_two_processes_save_shards_to_a_store_and_one_elsewhere_loads_them(server, new_machine):
    flags = ["--data", "toy", "--device", "cpu", "--precision", "fp32", "--out", server.url]
    command = [sys.executable, HERE / "troubled.py", *flags]
    more = ["--devices", "2", "--parallel", "fsdp", "--checkpoint-every", "2ba", "--keep-checkpoints", "1"]
    first = subprocess.run([*command, *more], env=environment(), capture_output=True, text=True)
    assert first.returncode == 0, first.stderr
    store = Store(server.url)
    assert [Path(name).name[:11] for name in store.list("checkpoints")][1:] == ["shard-00000", "shard-00001"]
    weights = store.read("model.safetensors")
    for name in ("model.safetensors", "result.json"):
        store.delete(name)
    new_machine()
    second = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert "Resuming from step 6" in second.stdout, second.stderr
    assert store.read("model.safetensors")[-1000:] == weights[-1000:]
    assert not any(SECRET.encode() in store.read(name) for name in store.list())


@pytest.mark.parametrize("server", SERVERS, indirect=True)
def test_a_wrong_key_or_an_unknown_host_is_refused_at_once(server, new_machine, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    if server.url.startswith("sftp"):
        shutil.copytree(server.folder / ".ssh", ".ssh")
        Path(".ssh/known_hosts").write_text("")
        monkeypatch.setenv("HOME", os.getcwd())
    with pytest.raises(vivace.VivaceError, match=r"Cannot use.*(PermissionError|Host key is not trusted)") as refusal:
        fit(Text(), server.url)
    assert "wrong-secret" not in str(refusal.value)


@pytest.mark.parametrize("server", SERVERS[1:], indirect=True)
def test_a_password_in_a_url_reaches_no_output_and_no_file(server, new_machine, capsys):
    url = server.url.replace("@", ":hunter/2@", 1)
    trainer = vivace.Trainer(Text(), f"{url}-data", out=url, device="cpu")
    trainer.fit()
    store = Store(server.url)
    written = [store.read(name) for name in store.list()]
    assert f"{server.url}-data".encode() in store.read("recipe.json")
    assert b"hunter" not in b"".join([*written, repr([*capsys.readouterr(), trainer.folder]).encode()])


def test_a_later_start_takes_over_and_the_earlier_one_stops(new_machine):
    class Rival(vivace.Callback):
        def on_step(self, step, progress):
            Path("store/.owner").write_text("another")

    with pytest.raises(vivace.VivaceError, match="taken over"):
        fit(Text(), Files().url, callbacks=[Rival()])
    assert not Path("store/checkpoints").exists()


def test_files_of_no_run_are_left_alone(new_machine):
    Path("store").mkdir()
    Path("store/model.safetensors").write_text("precious")
    with pytest.raises(vivace.VivaceError, match="belong to no Vivace run"):
        fit(Text(), Files().url)
    assert os.listdir("store") == ["model.safetensors"]


def test_a_run_loads_over_http_where_it_cannot_be_written(new_machine):
    pytest.importorskip("aiohttp")
    fit(Text(), "run")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.getcwd())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{web.server_port}/run"
        assert same_weights(vivace.load(url, recipe=Text()).state_dict(), saved_weights("run"))
        with pytest.raises(vivace.VivaceError, match="can only be read"):
            fit(Text(), url)
        with pytest.raises(Missing) as missing:
            Store(f"{url}?token=hunter2").read("nothing")
        web.shutdown()
    assert "hunter2" not in str(missing.value)


def test_the_cache_stays_within_its_limit_and_spares_what_is_in_use(new_machine, monkeypatch):
    monkeypatch.setenv("VIVACE_CACHE_GB", "2.5e-6")
    Path("store").mkdir()
    for name in "abcd":
        Path("store", name).write_bytes(bytes(1000))
    store = Store(Files().url)
    with store.cached("a"):
        for name in "bcd":
            with store.cached(name) as path:
                assert path.read_bytes() == bytes(1000)
    assert sorted(path.name for path in Path(os.environ["VIVACE_CACHE"]).glob("remote/*/files/*")) == ["a", "d"]
    with pytest.raises(vivace.VivaceError, match="Raise VIVACE_CACHE_GB"), store.mirrored():
        pass


@given(
    st.sampled_from(["sftp", "https", "s3"]),
    st.text(st.characters(min_codepoint=33, max_codepoint=126), max_size=12),
    st.sampled_from(["", "?X-Amz-Signature=hunter2&a=b"]),
)
def test_redacting_leaves_the_place_and_nothing_else(scheme, password, query):
    kept = f"{scheme}://{'me@' * (scheme == 'sftp')}host:22/a/b"
    assert redact(f"Cannot use {scheme}://me:p{password}@host:22/a/b{query} today.") == f"Cannot use {kept} today."
    assert redact(kept) == kept


@pytest.mark.parametrize("login", ["me:se same@host", "me:2024/sesame@host", "me:sesame@host/home/me@corp"])
def test_a_password_with_no_clear_end_is_refused_unshown(login):
    with pytest.raises(vivace.VivaceError, match="unclear") as refusal:
        Store(f"sftp://{login}/run")
    assert "same" not in str(refusal.value)


def test_a_failed_run_still_sends_its_log():
    with pytest.raises(InterruptedError):
        vivace.Trainer(Text(), "toy", out=Files().url, quiet=True, callbacks=[Crash(1)]).fit()
    assert len(losses("store")) == 2


def test_a_web_folder_is_listed_with_its_query():
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("?token=a%2Bb") else self.send_error(403)

    Path("site/in").mkdir(parents=True)
    Path("site/in/a.txt").write_text("a")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        with Store(f"http://127.0.0.1:{web.server_port}/site?token=a%2Bb").mirrored() as folder:
            assert (folder / "in/a.txt").read_text() == "a"
        web.shutdown()


def test_files_of_unknown_size_count_against_the_limit(new_machine, monkeypatch):
    monkeypatch.setenv("VIVACE_CACHE_GB", "2.5e-6")
    Path("store").mkdir()
    for name in "abcd":
        Path("store", name).write_bytes(bytes(1000))
        with Store(Files().url).cached(name, Entry(None, "")):
            pass
    assert len(list(Path(os.environ["VIVACE_CACHE"]).glob("remote/*/files/*"))) == 2
