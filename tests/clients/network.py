"""Three nodes, each in a network namespace of its own, on a bridge that only the test can reach."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from broker import BINARY, eventually, run

CLONE_NEWNET = 0x40000000
# Whatever becomes of the test, every process of it ends after this long.
LIFETIME = "900"
IDS = (1, 2, 3)


class Node:
    def __init__(self, number: int, home: Path) -> None:
        self.number, self.host = number, f"10.77.0.{number}"
        self.home = home / f"node-{number}"
        self.home.mkdir()
        self.holder = subprocess.Popen(["unshare", "--net", "sleep", LIFETIME])
        own = os.readlink("/proc/thread-self/ns/net")
        eventually(lambda: os.readlink(f"/proc/{self.holder.pid}/ns/net") != own, "the namespace is made")
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--net"]
        link = f"node{number}"
        run("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", str(self.holder.pid))
        run("ip", "link", "set", link, "master", "hub", "up")
        run(*self.enter, "ip", "-batch", "-", stdin=f"address add {self.host}/24 dev eth0\nlink set eth0 up\n")
        self.start()

    def start(self) -> None:
        peers = ",".join(f"{number}@10.77.0.{number}:33145" for number in IDS)
        command = [BINARY, "serve", "--data-dir", str(self.home / "data"), "--shards", "2", "--memory", "256MiB"]
        command += ["--node-id", str(self.number), "--peers", peers]
        command += ["--listen", f"{self.host}:9092", "--admin-listen", "off"]
        eventually(lambda: not run(*self.enter, "ss", "-Hltn"), "the ports are free")
        with (self.home / "broker.log").open("ab") as log:
            dies_with_test = ["setpriv", "--pdeathsig", "KILL"]
            self.process = subprocess.Popen([*self.enter, *dies_with_test, *command], stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self.kill()
        self.holder.kill()
        self.holder.wait()

    def hear_nothing_from(self, *others: Node, percent: int = 100) -> None:
        """Replaces its firewall. Clients always get through."""
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        rules = "".join(f"ip saddr {other.host} {chance} drop;" for other in others)
        table = f"table ip faults {{ chain input {{ type filter hook input priority 0; {rules} }}; }}"
        run(*self.enter, "nft", "-f", "-", stdin=f"flush ruleset\n{table}\n")

    def end_offset(self, topic: str) -> int | None:
        """What this very node says of partition 0, if it answers as its leader."""
        name = struct.pack(">h", len(topic)) + topic.encode()
        request = struct.pack(">hhihii", 2, 1, 0, -1, -1, 1) + name + struct.pack(">iiq", 1, 0, -1)
        try:
            with socket.create_connection((self.host, 9092), timeout=1) as connection:
                connection.sendall(struct.pack(">i", len(request)) + request)
                error, _, offset = struct.unpack(">hqq", connection.recv(1024)[-18:])
        except (OSError, struct.error):
            return None
        return None if error else int(offset)


@contextmanager
def three_nodes(home: Path) -> Iterator[list[Node]]:
    """Meanwhile the calling thread, and what it starts, are in a new namespace with the bridge."""
    libc = ctypes.CDLL(None, use_errno=True)
    with ExitStack() as stack:
        outside = stack.enter_context(open("/proc/thread-self/ns/net"))
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        stack.callback(libc.setns, outside.fileno(), CLONE_NEWNET)
        bridge = "link add hub type bridge\naddress add 10.77.0.254/24 dev hub\nlink set hub up\n"
        run("ip", "-batch", "-", stdin=bridge)
        nodes = []
        for number in IDS:
            nodes.append(Node(number, home))
            stack.callback(nodes[-1].close)
        yield nodes
