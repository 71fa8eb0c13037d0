"""A `tokscope serve` for a script to drive, on a loopback port of its own."""

import json
import re
import subprocess
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread

from prometheus_client.parser import text_string_to_metric_families

KEY = "a-test-key"
HEADERS = {"Authorization": f"Bearer {KEY}"}


@dataclass
class Server:
    process: subprocess.Popen[str]
    address: str

    @property
    def url(self) -> str:
        return f"http://{self.address}/v1"

    def connect(self) -> HTTPConnection:
        return HTTPConnection(self.address, timeout=300)

    def post(self, path: str, body: object) -> tuple[int, str]:
        """The status and the text of the answer. A body of bytes is sent as it is."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with closing(self.connect()) as connection:
            connection.request("POST", path, data, HEADERS)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self) -> dict[str, float]:
        """By name, without the prefix; a label's value follows a colon."""
        with closing(self.connect()) as connection:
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
        # The server logs every request, and would block on a full pipe.
        last_lines: deque[str] = deque(maxlen=40)
        reader = Thread(target=last_lines.extend, args=[process.stderr], daemon=True)
        try:
            while not (found := re.search(r"serving .* at http://([^/]+)", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise SystemExit(f"the server did not start:\n{said}")
            reader.start()
            yield Server(process, found[1])
        finally:
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                process.kill()
        reader.join()
        if process.wait():
            raise SystemExit(f"the server gave {process.returncode}:\n{''.join(last_lines)}")
