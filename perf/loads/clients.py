"""Clients that hold on to something while others go on."""

import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kit import wire
from kit.process import Failure, expect, wait_for
from kit.trial import TIME, Trial

from .keys import of_distinct_keys

SLOW_BYTES_PER_SECOND = 256 << 10
WRITERS = 200
# The coordinator is loading, is not there yet or is elsewhere, or the last transaction is still ending.
NOT_YET = {14, 15, 16, 51}


def slow_readers(trial: Trial) -> None:
    """four consumers read at 256 KiB/s, while another reads another topic as fast as it can"""
    readers, mebibyte = round(4 * trial.factor), of_distinct_keys(0, 1000, 1024)
    trial.start(512, shards=1)
    trial.must_create("slow", 8, {})
    trial.must_create("fast", 1, {})
    for _ in range(8):
        trial.spread("slow", 8, mebibyte)
    trial.spread("fast", 1, mebibyte)
    deadline = time.monotonic() + 2 * trial.rig.seconds

    def dawdle(connection: wire.Connection) -> None:
        connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        # The broker may close a connection that holds what others wait for.
        with suppress(OSError, Failure):
            while time.monotonic() < deadline:
                connection.start_fetch("slow", 8, 50 << 20)
                left = int.from_bytes(connection.read(4))
                while left and time.monotonic() < deadline:
                    left -= len(connection.read(min(left, SLOW_BYTES_PER_SECOND // 8)))
                    time.sleep(1 / 8)
        connection.close()

    waits, fast = [], trial.connection()
    with trial.timing(1), ThreadPoolExecutor(readers) as pool:
        for _ in range(readers):
            pool.submit(dawdle, trial.connect())
        while (asked := time.monotonic()) < deadline:
            fast.start_fetch("fast", 1, 2 << 20)
            expect(len(fast.receive().data) > len(mebibyte), "the fast consumer got no records")
            waits.append(time.monotonic() - asked)
    trial.figures[TIME] /= 1000 * len(waits)
    trial.figures["longest wait of the fast consumer, ms"] = max(waits) * 1000


class Writer:
    """A transactional producer that writes one record at a time to partition 0 of `t`."""

    def __init__(self, connection: wire.Connection, name: str) -> None:
        self.connection, self.name, self.sequence = connection, name, 0
        self.id = self.epoch = -1
        wait_for("a producer id", self.register)
        self.prefix = wire.string(name) + struct.pack(">qh", self.id, self.epoch)

    def register(self) -> bool:
        self.connection.send(wire.FIND_COORDINATOR, 1, wire.string(self.name) + b"\1")
        self.connection.receive()
        self.connection.send(wire.INIT_PRODUCER_ID, 0, wire.string(self.name) + struct.pack(">i", 900_000))
        reply = self.connection.receive()
        error, self.id, self.epoch = reply.take("4xh"), reply.take("q"), reply.take("h")
        return is_done(error)


def is_done(error: int) -> bool:
    expect(error == 0 or error in NOT_YET, f"a transaction got the error {error}")
    return error == 0


def begin(writers: list[Writer]) -> list[Writer]:
    """Gives those that have begun a transaction and written its record."""
    partition = wire.array([wire.string("t") + wire.array([bytes(4)])])
    for writer in writers:
        writer.connection.send(wire.ADD_PARTITIONS_TO_TXN, 0, writer.prefix + partition)
    begun = []
    for writer in writers:
        reply = writer.connection.receive()
        reply.take("i")
        if is_done(reply.errors("4xh")[0]):
            batch = wire.batch([(b"k", b"v", {})], wire.TRANSACTIONAL, (writer.id, writer.epoch, writer.sequence))
            writer.connection.start_produce({"t": {0: batch}}, writer.name)
            writer.sequence += 1
            begun.append(writer)
    for writer in begun:
        errors = writer.connection.finish_produce()
        expect(errors == [0], f"a transaction's record got the error {errors}")
    return begun


def end(writers: list[Writer]) -> None:
    """Each commits every other transaction, and aborts the rest."""
    for writer in writers:
        writer.connection.send(wire.END_TXN, 0, writer.prefix + bytes([writer.sequence % 2]))
    for writer in writers:
        error = writer.connection.receive().take("4xh")
        expect(error == 0, f"the end of a transaction got the error {error}")


def open_transaction(trial: Trial) -> None:
    """40,000 transactions under a rule, half of them aborted, behind one that stays open until the end"""
    left = count = trial.sized(40_000)
    trial.start(256)
    trial.must_create("t", 1, {"whittle.keep": 1})
    oldest, *writers = (Writer(trial.connect(), f"writer-{n}") for n in range(1 + min(WRITERS, count)))
    wait_for("the open transaction", lambda: bool(begin([oldest])))
    with trial.timing(count):
        while left:
            begun = begin(writers[:left])
            end(begun)
            left -= len(begun)
        end([oldest])
        # This is acknowledged only once the rule has gone through all that waited.
        trial.spread("t", 1, wire.batch([(b"k", b"last", {})]))
    ended = trial.broker.total("t", "ended_records")
    expect(ended >= count // 2, f"the rule ended only {ended} of {count} records")
