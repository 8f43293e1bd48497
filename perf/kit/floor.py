"""The least that a durable broker can do: read from a socket into a huge page, write it with O_DIRECT and O_DSYNC, and answer.

It has a thread and a file for each connection, and no checksum, index or reader.
"""

import mmap
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .process import expect

BLOCK = 4096
HUGE_PAGE = 2 << 20
FILE_BYTES = 1 << 30


def store(connection: socket.socket, directory: Path, size: int) -> None:
    """Writes all whole messages that have come in one go, and answers each with a byte."""
    file = os.open(directory, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT | os.O_DSYNC)
    os.posix_fallocate(file, 0, FILE_BYTES)
    memory = mmap.mmap(-1, HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    buffer, position = memoryview(memory)[: HUGE_PAGE // size * size], 0
    connection.sendall(b"\0")
    while held := connection.recv_into(buffer):
        if missing := -held % size:
            held += connection.recv_into(buffer[held:], missing, socket.MSG_WAITALL)
        position += os.pwrite(file, buffer[:held], position % FILE_BYTES)
        connection.sendall(bytes(held // size))


def serve(listener: socket.socket, directory: Path, size: int) -> None:
    while True:
        connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=store, args=(connection, directory, size)).start()


@contextmanager
def streams(directory: Path, count: int, size: int) -> Iterator[list[socket.socket]]:
    """Connections to a floor in a process of its own, for messages of `size`, which is whole blocks."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listener, directory, size))
        server.start()
        try:
            connections = [socket.create_connection(listener.getsockname(), timeout=60) for _ in range(count)]
            for connection in connections:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await_answer(connection)
            yield connections
        finally:
            server.kill()
            server.join()
            os.sync()


def await_answer(connection: socket.socket) -> None:
    expect(connection.recv(1) != b"", "the floor has failed")


def megabytes_per_second(directory: Path, seconds: float) -> float:
    """For 16 streams, each with 5 messages of 128 KiB in flight."""
    message, in_flight = os.urandom(128 << 10), 5

    def pour(connection: socket.socket) -> int:
        answered = 0
        connection.sendall(message * in_flight)
        while time.monotonic() < deadline:
            await_answer(connection)
            answered += 1
            connection.sendall(message)
        return answered

    with streams(directory, 16, len(message)) as connections, ThreadPoolExecutor(16) as pool:
        deadline = time.monotonic() + seconds
        return sum(pool.map(pour, connections)) * len(message) / 1e6 / seconds


def waits_ms(directory: Path, seconds: float) -> list[float]:
    """For one block at a time."""
    message, waits = os.urandom(BLOCK), []
    with streams(directory, 1, BLOCK) as [connection]:
        deadline = time.monotonic() + seconds
        while (started := time.monotonic()) < deadline:
            connection.sendall(message)
            await_answer(connection)
            waits.append((time.monotonic() - started) * 1e3)
    return waits
