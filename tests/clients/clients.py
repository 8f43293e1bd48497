"""Four clients that share no code, behind one interface. Each works on the topic `events`."""

from __future__ import annotations

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import aiokafka

import kafka
from broker import run

TOPIC, GROUP = "events", "readers"
# How long a consumer that has all it expects goes on reading, to show that there is no more.
LINGER_MS = 500

Record = tuple[str, dict[str, str]]
"""A value and its headers."""
Received = list[tuple[int, str]]
"""Offsets and values."""


def encoded(headers: dict[str, str]) -> list[tuple[str, bytes]]:
    return [(name, value.encode()) for name, value in headers.items()]


@dataclass
class Client:
    address: str

    def produce(self, records: list[Record]) -> None:
        raise NotImplementedError

    def consume(self, expected: int) -> Received:
        """Joins the group, reads the committed records from the group's offset on, commits and leaves."""
        raise NotImplementedError


class Kcat(Client):
    def produce(self, records: list[Record]) -> None:
        for value, headers in records:
            flags = [f"-H{name}={text}" for name, text in headers.items()]
            run("kcat", "-P", "-b", self.address, "-t", TOPIC, *flags, stdin=value)

    def consume(self, expected: int) -> Received:
        group = ["-G", GROUP, "-X", "auto.offset.reset=earliest"]
        printed = run("kcat", "-b", self.address, *group, "-e", "-f", "%o %s\n", TOPIC)
        return [(int(offset), value) for offset, value in map(str.split, printed.splitlines())]


class KafkaPython(Client):
    def produce(self, records: list[Record]) -> None:
        producer = kafka.KafkaProducer(bootstrap_servers=self.address)
        for sent in [producer.send(TOPIC, value.encode(), headers=encoded(headers)) for value, headers in records]:
            sent.get(30)
        producer.close()

    def transact(self, value: str, commit: bool) -> None:
        producer = kafka.KafkaProducer(bootstrap_servers=self.address, transactional_id="writer")
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(TOPIC, value.encode()).get(30)
        (producer.commit_transaction if commit else producer.abort_transaction)()
        producer.close()

    def consume(self, expected: int) -> Received:
        consumer = kafka.KafkaConsumer(
            TOPIC,
            bootstrap_servers=self.address,
            group_id=GROUP,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            consumer_timeout_ms=30_000,
        )
        records = [next(consumer) for _ in range(expected)]
        records += [record for batch in consumer.poll(LINGER_MS).values() for record in batch]
        consumer.commit()
        consumer.close()
        return [(record.offset, record.value.decode()) for record in records]


class Aiokafka(Client):
    def produce(self, records: list[Record]) -> None:
        async def produce() -> None:
            async with aiokafka.AIOKafkaProducer(bootstrap_servers=self.address, enable_idempotence=True) as producer:
                sent = [await producer.send(TOPIC, value.encode(), headers=encoded(h)) for value, h in records]
                await asyncio.gather(*sent)

        asyncio.run(produce())

    def transact(self, value: str, commit: bool) -> None:
        async def transact() -> None:
            async with aiokafka.AIOKafkaProducer(bootstrap_servers=self.address, transactional_id="writer") as producer:
                await producer.begin_transaction()
                await producer.send_and_wait(TOPIC, value.encode())
                await (producer.commit_transaction() if commit else producer.abort_transaction())

        asyncio.run(transact())

    def consume(self, expected: int) -> Received:
        async def consume() -> Received:
            async with aiokafka.AIOKafkaConsumer(
                TOPIC,
                bootstrap_servers=self.address,
                group_id=GROUP,
                auto_offset_reset="earliest",
                isolation_level="read_committed",
            ) as consumer:
                records = [await asyncio.wait_for(consumer.getone(), 30) for _ in range(expected)]
                late = await consumer.getmany(timeout_ms=LINGER_MS)
                records += [record for batch in late.values() for record in batch]
                await consumer.commit()
                return [(record.offset, record.value.decode()) for record in records]

        return asyncio.run(consume())


class KafkaJs(Client):
    def call(self, action: str, **arguments: object) -> str:
        request = {"address": self.address, "topic": TOPIC, "group": GROUP, **arguments}
        return run("node", Path(__file__).parent / "kafkajs/client.js", action, json.dumps(request))

    def produce(self, records: list[Record]) -> None:
        self.call("produce", records=records)

    def transact(self, value: str, commit: bool) -> None:
        self.call("transact", value=value, commit=commit)

    def consume(self, expected: int) -> Received:
        printed = self.call("consume", expected=expected, lingerMs=LINGER_MS)
        return [(offset, value) for offset, value in json.loads(printed)]
