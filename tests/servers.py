"""A real S3 server and OpenSSH's SFTP, on loopback. tests/servers.sh installs them.

Import the fixtures with `from servers import *`. Each gives a fresh `.url`, and can `.stop()` and `.start()` again.
"""

import getpass
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

__all__ = ["s3", "s3_server", "sftp", "sftp_server"]

PROGRAMS = Path(os.environ.get("VIVACE_TEST_SERVERS", Path(__file__).parents[1] / ".venv-servers"), "bin")
KEY, SECRET = "test-key", "not-a-real-secret"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    def __init__(self, folder, port, program, *arguments):
        assert (PROGRAMS / program).exists(), "Run tests/servers.sh first."
        self.folder, self.port, self.command = folder, port, [PROGRAMS / program, *map(str, arguments)]
        self.process = self.user = None

    def start(self):
        if self.process:
            return
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, cwd=self.folder, user=self.user)
        for _ in range(3000):
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.1)
        raise TimeoutError(self.command)

    def stop(self):
        """Without warning, and with its open connections."""
        if self.process:
            for process in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
            self.process = None


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("s3"), free_ports(8)
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    flags = [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-s3", "-s3.config=users.json", "-s3.port.iceberg=0"]
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64", "-master.raftHashicorp"]
    flags += ["-master.electionTimeout=1s", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    server = Server(folder, ports[0], "weed", "server", *flags)
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    import s3fs

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{s3_server.port}", "DEFAULT_REGION": "us-east-1"}
    variables |= {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}
    variables |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    s3_server.start()
    system = s3fs.S3FileSystem(skip_instance_cache=True)
    if not system.exists("tests"):
        system.mkdir("tests")
    s3_server.url = f"s3://tests/{uuid.uuid4().hex}"
    return s3_server


@pytest.fixture(scope="session")
def sftp_server():
    folder, (port,) = Path(tempfile.mkdtemp(prefix="vivace-sftp-")), free_ports(1)
    (folder / ".ssh").mkdir()
    settings = {"ListenAddress": f"127.0.0.1:{port}", "HostKey": folder / "host", "PidFile": "none"}
    settings |= {"AuthorizedKeysFile": folder / ".ssh/id_ed25519.pub", "StrictModes": "no"}
    settings |= {"PasswordAuthentication": "no", "KbdInteractiveAuthentication": "no", "PerSourcePenalties": "no"}
    settings |= {"Subsystem": "sftp internal-sftp", "ForceCommand": "internal-sftp", "DisableForwarding": "yes"}
    (folder / "config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    server = Server(folder, port, "sshd", "-D", "-e", "-f", folder / "config")
    for key in ("host", ".ssh/id_ed25519"):
        subprocess.run([PROGRAMS / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    if os.geteuid() == 0:  # as root, sshd would need an account and a folder of its own on the system
        server.user = "daemon"
        for path in (folder, *folder.rglob("*")):
            shutil.chown(path, server.user)
    yield server
    server.stop()
    shutil.rmtree(folder)


@pytest.fixture
def sftp(sftp_server, monkeypatch):
    monkeypatch.setenv("HOME", str(sftp_server.folder))  # for its key and its known hosts
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    sftp_server.start()
    user = sftp_server.user or getpass.getuser()
    sftp_server.url = f"sftp://{user}@127.0.0.1:{sftp_server.port}{sftp_server.folder}/{uuid.uuid4().hex}"
    return sftp_server
