"""A whittle process on loopback ports of its own."""

from __future__ import annotations

import itertools
import os
import random
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from confluent_kafka.admin import AdminClient, NewTopic

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("WHITTLE_BIN", str(ROOT / "target/release/whittle"))


def eventually(check: Callable[[], object], what: str, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline, f"not within {seconds} s: {what}"
        time.sleep(0.05)


def run(*command: str | Path, stdin: str = "", timeout: float = 120) -> str:
    """What a program prints. It must succeed."""
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def own_ports() -> Iterator[int]:
    """A port that is free now may be one whose broker is yet to start, so no two workers draw on the same.

    All are below the ephemeral range, so that no client takes a port while its broker is down.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    return filter(is_free, itertools.cycle(random.sample(ports, len(ports))))


PORTS = own_ports()


class Broker:
    def __init__(self, home: Path, *flags: str) -> None:
        self.ports = [next(PORTS), next(PORTS)]
        self.address, self.admin_address = (f"127.0.0.1:{port}" for port in self.ports)
        self.home, self.flags = home, flags

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def spawn(self) -> None:
        eventually(lambda: all(map(is_free, self.ports)), "the ports are free")
        listeners = ["--listen", self.address, "--admin-listen", self.admin_address]
        command = [BINARY, "serve", "--data-dir", str(self.home / "data"), "--shards", "2", *listeners, *self.flags]
        with (self.home / "broker.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def start(self) -> None:
        self.spawn()
        try:
            eventually(self.is_ready, "the broker is ready")
        except BaseException:
            self.kill()
            raise

    def is_ready(self) -> bool:
        assert self.process.poll() is None, (self.home / "broker.log").read_text()[-2000:]
        try:
            self.http("/ready")
        except OSError:
            return False
        return True

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def crash_and_restart(self) -> None:
        self.kill()
        self.start()

    def http(self, path: str) -> str:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return str(direct.open(f"http://{self.admin_address}{path}", timeout=10).read().decode())

    def create_topic(self, name: str, partitions: int = 1, config: dict[str, str] | None = None) -> None:
        admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        admin.create_topics([NewTopic(name, partitions, config=config or {})])[name].result(30)


@contextmanager
def cluster(home: Path, *flags: str) -> Iterator[list[Broker]]:
    """Three nodes, all ready."""
    nodes = [Broker(home / str(n)) for n in (1, 2, 3)]
    peers = ",".join(f"{n}@127.0.0.1:{next(PORTS)}" for n in (1, 2, 3))
    with ExitStack() as running:
        for n, node in enumerate(nodes, 1):
            node.home.mkdir()
            node.flags = ("--node-id", str(n), "--peers", peers, *flags)
            node.spawn()
            running.callback(node.kill)
        eventually(lambda: all(node.is_ready() for node in nodes), "the cluster forms")
        yield nodes
