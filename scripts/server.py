"""A `tokscope serve` for a script to drive, on a loopback port of its own."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

KEY = "a-test-key"
HEADERS = {"Authorization": f"Bearer {KEY}"}


@dataclass
class Server:
    process: subprocess.Popen[str]
    address: str

    def connect(self) -> HTTPConnection:
        return HTTPConnection(self.address, timeout=300)

    def metrics(self) -> dict[str, float]:
        """By name, without the prefix; a label's value follows a colon."""
        connection = self.connect()
        connection.request("GET", "/metrics", headers=HEADERS)
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        return {
            ":".join([sample.name.removeprefix("tokscope_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def resident_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1024


@contextmanager
def serving(tokscope: Path, *options: object) -> Iterator[Server]:
    """Afterwards the server must drain, and exit with status 0."""
    command = [*map(str, [tokscope, "serve", "--port", 0, "--api-key", KEY, *options])]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        said = ""
        try:
            while not (found := re.search(r"serving .* at http://([^/]+)", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise SystemExit(f"the server did not start:\n{said}")
            yield Server(process, found[1])
        finally:
            process.terminate()
        if process.wait(60):
            raise SystemExit(f"the server gave {process.returncode}:\n{process.stderr.read()}")
