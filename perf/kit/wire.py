"""Kafka's protocol by hand, for batches and requests that no stock client would make."""

import gzip
import socket
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .process import expect

PRODUCE, FETCH, FIND_COORDINATOR, CREATE_TOPICS = 0, 1, 10, 19
INIT_PRODUCER_ID, ADD_PARTITIONS_TO_TXN, END_TXN = 22, 24, 26
GZIP, TRANSACTIONAL = 1, 16
PATIENCE_SECONDS = 300

# A key, a value, and headers.
Record = tuple[bytes, bytes, Mapping[bytes, bytes]]
# By topic, then by partition.
Batches = Mapping[str, Mapping[int, bytes]]


def crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def crc32c(data: bytes, seed: int = 0) -> int:
    """A few megabytes a second, so a load builds its batches once."""
    crc = seed ^ 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[crc & 255 ^ byte] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def varint(number: int) -> bytes:
    rest, out = number << 1, bytearray()
    while rest > 127:
        out.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*out, rest])


def sized(data: bytes) -> bytes:
    return varint(len(data)) + data


def string(text: str | None) -> bytes:
    return b"\xff\xff" if text is None else struct.pack(">h", len(text)) + text.encode("ascii")


def array(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return struct.pack(">i", len(listed)) + b"".join(listed)


def batch(records: Sequence[Record], attributes: int = 0, producer: tuple[int, int, int] = (-1, -1, -1)) -> bytes:
    """`producer` is an id, an epoch and the first sequence number."""
    encoded = bytearray()
    for delta, (key, value, headers) in enumerate(records):
        tail = varint(len(headers)) + b"".join(sized(name) + sized(text) for name, text in headers.items())
        encoded += sized(b"\0\0" + varint(delta) + sized(key) + sized(value) + tail)
    now_ms, count = int(time.time() * 1000), len(records)
    checked = struct.pack(">hiqqqhii", attributes, count - 1, now_ms, now_ms, *producer, count)
    checked += gzip.compress(encoded) if attributes & GZIP else encoded
    return struct.pack(">qiibI", 0, len(checked) + 9, -1, 2, crc32c(checked)) + checked


class Reply:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 4

    def take(self, layout: str) -> Any:
        """The first of these fields."""
        values = struct.unpack_from(">" + layout, self.data, self.at)
        self.at += struct.calcsize(">" + layout)
        return values[0]

    def skip_string(self) -> None:
        length = self.take("h")
        self.at += max(length, 0)

    def errors(self, layout: str) -> list[int]:
        """The error of each partition of each topic. `layout` is a partition's, with only that field kept."""
        found = []
        for _ in range(self.take("i")):
            self.skip_string()
            found += [self.take(layout) for _ in range(self.take("i"))]
        return found


class Connection:
    """Its answers come in the order of its requests."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming = self.socket.makefile("rb")

    def close(self) -> None:
        self.incoming.close()
        self.socket.close()

    def send(self, api: int, version: int, body: bytes) -> None:
        self.socket.sendall(struct.pack(">ihhih", len(body) + 10, api, version, 0, -1) + body)

    def read(self, count: int) -> bytes:
        data = self.incoming.read(count)
        expect(len(data) == count, "the broker closed a connection")
        return data

    def receive(self) -> Reply:
        return Reply(self.read(int.from_bytes(self.read(4))))

    def create_topic(self, name: str, partitions: int, replicas: int, configs: Mapping[str, object]) -> int:
        """Gives the error."""
        pairs = array(string(key) + string(str(value)) for key, value in configs.items())
        topic = string(name) + struct.pack(">ih", partitions, replicas) + array([]) + pairs
        self.send(CREATE_TOPICS, 2, array([topic]) + struct.pack(">i?", PATIENCE_SECONDS * 1000, False))
        reply = self.receive()
        reply.take("ii")
        reply.skip_string()
        return int(reply.take("h"))

    def start_produce(self, batches: Batches, transactional_id: str | None = None) -> None:
        topics = (
            string(topic) + array(struct.pack(">ii", index, len(data)) + data for index, data in parts.items())
            for topic, parts in batches.items()
        )
        terms = string(transactional_id) + struct.pack(">hi", -1, PATIENCE_SECONDS * 1000)
        self.send(PRODUCE, 3, terms + array(topics))

    def finish_produce(self) -> list[int]:
        """Gives each batch's error."""
        return self.receive().errors("4xh16x")

    def produce(self, batches: Batches) -> list[int]:
        self.start_produce(batches)
        return self.finish_produce()

    def start_fetch(self, topic: str, partitions: int, max_bytes: int) -> None:
        """From the beginning of each partition."""
        places = array(struct.pack(">iqi", index, 0, max_bytes) for index in range(partitions))
        self.send(FETCH, 4, struct.pack(">iiiib", -1, 0, 1, max_bytes, 0) + array([string(topic) + places]))
