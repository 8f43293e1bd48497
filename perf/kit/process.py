"""Child processes that can be measured, and waiting with a deadline."""

import os
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Word = str | int | float | Path
API_VERSIONS_REQUEST = struct.pack(">ihhih", 10, 18, 0, 0, -1)


class Failure(Exception):
    """A measurement could not be made, or its records did not add up."""


def expect(holds: bool, message: str) -> None:
    if not holds:
        raise Failure(message)


def output(command: Sequence[Word], env: Mapping[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=1800, env=env, check=False)
    expect(done.returncode == 0, f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def wait_for(what: str, holds: Callable[[], bool], pause: float = 0.05, limit: float = 600) -> None:
    deadline = time.monotonic() + limit
    while not holds():
        expect(time.monotonic() < deadline, f"gave up after {limit:.0f} s waiting for {what}")
        time.sleep(pause)


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


def disk_bytes(directory: Path) -> int:
    """The space that a directory takes, while files come and go in it."""
    total = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            try:
                total += os.stat(os.path.join(parent, name)).st_blocks * 512
            except FileNotFoundError:
                continue
    return total


class Server:
    """One broker process, which can be killed and started again."""

    def __init__(self, command: Sequence[Word], port: int, log: Path, env: Mapping[str, str] | None = None) -> None:
        self.command = [str(word) for word in command]
        self.port = port
        self.log = log
        self.env = env
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env
            )

    def await_port(self) -> None:
        def listens() -> bool:
            if self.process.poll() is not None:
                raise Failure(f"{self.command[0]} exited:\n{self.log.read_text()[-2000:]}")
            # The socket of a killed process can outlive it, so only an answer counts.
            try:
                with socket.create_connection(("127.0.0.1", self.port), timeout=1) as probe:
                    probe.sendall(API_VERSIONS_REQUEST)
                    return bool(probe.recv(1))
            except OSError:
                return False

        wait_for(f"port {self.port}", listens, pause=0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        # Linux's id for a process's CPU clock, which Python cannot ask for. /proc counts only in hundredths.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def thread_cpu_seconds(self, name: str) -> float:
        """Of the threads with this name."""
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        named = (task for task in tasks if (task / "comm").read_text().strip() == name)
        return sum(int((task / "schedstat").read_text().split()[0]) for task in named) / 1e9

    def holds_removed_segments(self) -> bool:
        """Whether whittle has yet to free the space of some."""
        descriptors = Path(f"/proc/{self.process.pid}/fd")
        return descriptors.exists() and any(
            it.resolve().name.endswith(".seg (deleted)") for it in descriptors.iterdir()
        )

    def peak_rss_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024
