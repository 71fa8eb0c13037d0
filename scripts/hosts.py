"""Several hosts on one machine, each a network namespace, for Open MPI to run on. It needs root.

The calling process leaves the machine's network for good and becomes the first host, so fetch
models first. The namespaces have no names, and go with their processes.
"""

import ctypes
import fcntl
import multiprocessing
import os
import select
import signal
import struct
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from scripts.common import run

CLONE_NEWNET = 0x40000000
TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001
# Large packets keep the relay's share of a core small.
RELAY_MTU = 65000
SUBNET = "10.200.0"

os.environ |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def address(host: int) -> str:
    return f"{SUBNET}.{host + 1}"


@dataclass
class Hosts:
    # A process in each host but the first.
    holders: list[int]
    # Stands in for ssh.
    agent: Path

    def inside(self, host: int) -> list[str]:
        """What makes a command run there."""
        return ["nsenter", "-t", str(self.holders[host - 1]), "-n", "-u"] if host else []

    def mpirun(self, ranks: int, *options: str) -> list[str]:
        """One rank on each of the first hosts."""
        hosts = ",".join(map(address, range(ranks)))
        launching = ["--mca", "plm_rsh_agent", str(self.agent), "--mca", "routed", "direct"]
        placing = ["-n", str(ranks), "--host", hosts, "--bind-to", "none"]
        return ["mpirun", *launching, "--mca", "btl", "self,tcp", *placing, *options]

    def processes(self) -> dict[int, tuple[int, str]]:
        """The host and the name of each process of MPI or tokscope."""
        networks = [Path(f"/proc/{it}/ns/net").readlink() for it in [os.getpid(), *self.holders]]
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                network, name = (folder / "ns/net").readlink(), (folder / "comm").read_text()
            except OSError:
                continue
            if network in networks and name.strip() in {"tokscope", "mpirun", "orted", "prted"}:
                found[int(folder.name)] = networks.index(network), name.strip()
        return found

    def end_processes(self) -> None:
        for process in self.processes():
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def cut(self, host: int) -> None:
        """Its packets vanish, as when a cable is pulled behind a switch."""
        run("ip", "link", "set", f"port{host}", "nomaster")

    def mend(self, host: int) -> None:
        run("ip", "link", "set", f"port{host}", "master", "link0")


def relay(ends: list[int], delay: float) -> None:
    """Passes each packet to the other end, so many seconds later. Not every kernel has netem."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    queue: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0.0, queue[0][0] - time.monotonic()) if queue else None
        for end in select.select(ends, [], [], timeout)[0]:
            queue.append((time.monotonic() + delay, sum(ends) - end, os.read(end, RELAY_MTU)))
        while queue and queue[0][0] <= time.monotonic():
            # One end may not be up yet.
            with suppress(OSError):
                os.write(*queue.popleft()[1:])


def join_by_relay(stack: ExitStack, holder: int, delay: float) -> None:
    ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for host, end in enumerate(ends):
        stack.callback(os.close, end)
        request = struct.pack("16sH", f"link{host}".encode(), IFF_TUN_WITHOUT_HEADER)
        fcntl.ioctl(end, TUNSETIFF, request)
        run("ip", "link", "set", f"link{host}", "mtu", RELAY_MTU)
    run("ip", "link", "set", "link1", "netns", holder)
    process = multiprocessing.get_context("fork").Process(target=relay, args=(ends, delay))
    process.start()
    stack.callback(process.join)
    stack.callback(process.kill)


def join_by_bridge(holders: list[int]) -> None:
    run("ip", "link", "add", "link0", "type", "bridge")
    for host, holder in enumerate(holders, 1):
        peer = ["peer", f"link{host}", "netns", holder]
        run("ip", "link", "add", f"port{host}", "up", "master", "link0", "type", "veth", *peer)


def start_holder(stack: ExitStack, host: int) -> int:
    script = f"hostname host{host} && echo && exec sleep infinity"
    command = ["unshare", "--net", "--uts", "sh", "-c", script]
    holder = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(holder.kill)
    if holder.stdout is None or not holder.stdout.readline():
        raise SystemExit("cannot make a network namespace")
    return holder.pid


@contextmanager
def hosts(count: int, delay: float = 0.0) -> Iterator[Hosts]:
    """With a delay, in seconds each way, there must be two."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        raise SystemExit("cannot make a network namespace; run this as root")
    with ExitStack() as stack:
        holders = [start_holder(stack, host) for host in range(1, count)]
        if delay:
            join_by_relay(stack, holders[0], delay)
        else:
            join_by_bridge(holders)
        made = Hosts(holders, Path(stack.enter_context(tempfile.TemporaryDirectory()), "agent"))
        stack.callback(made.end_processes)
        cases = ""
        for host in range(count):
            inside, link = made.inside(host), f"link{host}"
            run(*inside, "ip", "address", "add", f"{address(host)}/24", "dev", link)
            for device in ["lo", link]:
                run(*inside, "ip", "link", "set", device, "up")
            cases += f'{address(host)}) shift; exec {" ".join(inside)} sh -c "$*" ;;\n'
        made.agent.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\n')
        made.agent.chmod(0o755)
        yield made
