"""A real S3 server on this machine: SeaweedFS."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

from siftlake import SiftlakeError, s3
from tests.support.browser import wait_until

WEED_PATH = shutil.which("weed")
ACCESS_KEY = "AKIATESTKEYOFSIFTLAKE"
SECRET_KEY = "a-secret-that-must-stay-out-of-lakes"
PORT_OPTIONS = ("master.port", "volume.port", "filer.port", "s3.port")


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class SeaweedServer:
    """A storage process, which starts on construction, and an S3 gateway process that can be restarted."""

    def __init__(self, directory):
        self.directory = directory
        option_names = [*PORT_OPTIONS, *(f"{name}.grpc" for name in PORT_OPTIONS)]
        self.ports = dict(zip(option_names, find_free_ports(len(option_names)), strict=True))
        user = {
            "name": "test",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin"],
        }
        (directory / "users.json").write_text(json.dumps({"identities": [user]}))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        options = {name: port for name, port in self.ports.items() if not name.startswith("s3")}
        options |= {"filer": "true", "dir": directory, "ip": "127.0.0.1", "volume.max": 20}
        options |= {"master.volumeSizeLimitMB": 64, "master.peers": "none", "master.telemetry": "false"}
        self.storage = self._start_process("server", options)

    def start_gateway(self):
        """Start the gateway and wait until it accepts writes. The variables in `environment` must be set."""
        options = {"port": self.ports["s3.port"], "port.grpc": self.ports["s3.port.grpc"], "port.iceberg": 0}
        filer = f"127.0.0.1:{self.ports['filer.port']}.{self.ports['filer.port.grpc']}"
        self.gateway = self._start_process("s3", options | {"filer": filer, "config": self.directory / "users.json"})
        wait_until(self._is_ready)

    def kill_gateway(self):
        self.gateway.kill()
        self.gateway.wait()

    def stop_all(self):
        self.kill_gateway()
        self.storage.kill()
        self.storage.wait()

    def _start_process(self, program, options):
        command = [WEED_PATH, program, "-ip.bind=127.0.0.1", *(f"-{name}={value}" for name, value in options.items())]
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory)

    def _is_ready(self):
        assert self.gateway.poll() is None, (self.directory / "log").read_text()
        with suppress(OSError, SiftlakeError):
            socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
            return s3.write_object("s3://bucket/ready", b"1")
        return False


def upload_directory(directory, url):
    for file in (file for file in directory.rglob("*") if file.is_file()):
        s3.write_object(f"{url}/{file.relative_to(directory).as_posix()}", file.read_bytes())
    return url
