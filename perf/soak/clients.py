"""The librdkafka clients: one thread that writes and audits each topic, and one that follows."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from kit.process import Failure, expect

from .models import Partition, Record, Transactional

PATIENCE = 120
TICK = 0.1


class Client(threading.Thread):
    """Runs until it is told to stop, or has a failure to show."""

    def __init__(self, topic: str, bootstrap: str) -> None:
        super().__init__(daemon=True)
        self.topic = topic
        # Each kill would fill the terminal with complaints about connections.
        quiet = logging.getLogger("librdkafka")
        quiet.setLevel(logging.CRITICAL)
        self.settings: dict[str, Any] = {
            "bootstrap.servers": bootstrap,
            "reconnect.backoff.max.ms": 500,
            "logger": quiet,
        }
        self.stopping = threading.Event()
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            self.work()
        except Exception as failure:
            self.failure = failure
            raise

    def work(self) -> None:
        raise NotImplementedError

    def consumer(self, settings: dict[str, Any]) -> Consumer:
        usual = {"group.id": "soak", "auto.offset.reset": "earliest", "check.crcs": True}
        return Consumer({**self.settings, **usual, **settings})


class Writer(Client):
    def __init__(self, topic: str, bootstrap: str, models: list[Partition], rate: float) -> None:
        super().__init__(topic, bootstrap)
        self.models = models
        self.per_tick = max(1, round(rate * TICK / len(models)))
        self.audit_due = threading.Event()
        self.audits = 0
        self.transactions = [model for model in models if isinstance(model, Transactional)]
        settings = {"enable.idempotence": True, "linger.ms": 2, "compression.type": "lz4"}
        if self.transactions:
            settings |= {"transactional.id": "soak", "transaction.timeout.ms": 300_000}
        self.producer = Producer({**self.settings, **settings})

    def work(self) -> None:
        if self.transactions:
            self.producer.init_transactions(PATIENCE)
        while not self.stopping.is_set():
            due = time.monotonic() + TICK
            if self.transactions:
                self.transact()
            else:
                self.send()
            self.producer.poll(0)
            if self.audit_due.is_set():
                self.audit_due.clear()
                self.audit()
            time.sleep(max(0, due - time.monotonic()))
        self.audit()

    def send(self) -> None:
        for index, model in enumerate(self.models):
            for _ in range(self.per_tick):
                record = model.next_record()
                self.producer.produce(
                    self.topic,
                    key=record.key,
                    value=record.value,
                    partition=index,
                    headers=[record.marker] if record.marker else None,
                    on_delivery=partial(delivered, model, record),
                )

    def flush(self) -> None:
        expect(self.producer.flush(PATIENCE) == 0, f"{self.topic} takes no records")

    def transact(self) -> None:
        self.producer.begin_transaction()
        self.send()
        self.flush()
        commit = self.models[0].random.random() < 0.8
        end = self.producer.commit_transaction if commit else self.producer.abort_transaction
        end(PATIENCE)
        for model in self.transactions:
            model.decide(commit)

    def audit(self) -> None:
        """Reads the whole topic while nothing is in flight."""
        self.flush()
        consumer = self.consumer({"enable.auto.commit": False, "enable.partition.eof": True, "fetch.wait.max.ms": 10})
        for index, model in enumerate(self.models):
            partition = TopicPartition(self.topic, index, OFFSET_BEGINNING)
            consumer.assign([partition])
            read = read_to_end(consumer, model.name)
            log_start, _ = retrying(partial(consumer.get_watermark_offsets, partition, 5))
            model.audit(read, log_start)
        consumer.close()
        self.audits += 1


def delivered(model: Partition, record: Record, error: KafkaError | None, sent: Message) -> None:
    expect(error is None, f"{model.name} refused a record: {error}")
    # librdkafka gives no offset for a batch whose answer was in doubt, once the next one succeeds.
    # The offsets of later records, and the audit, then show whether it is where it is due.
    offset = sent.offset()
    model.acknowledge(model.end if offset is None else offset, record)


def offset_of(message: Message) -> int:
    offset = message.offset()
    if offset is None:
        raise Failure(f"a record of {message.topic()} has no offset")
    return offset


def retrying(ask: Callable[[], tuple[int, int]]) -> tuple[int, int]:
    """The next kill may come in the middle of an audit."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return ask()
        except KafkaException:
            if time.monotonic() > deadline:
                raise
            time.sleep(TICK)


def read_to_end(consumer: Consumer, name: str) -> dict[int, tuple[bytes, bytes | None]]:
    read: dict[int, tuple[bytes, bytes | None]] = {}
    last = -1
    while (message := consumer.poll(PATIENCE)) is not None:
        if (error := message.error()) is not None:
            expect(error.code() == KafkaError._PARTITION_EOF, f"{name} cannot be read: {error}")
            return read
        expect(offset_of(message) > last, f"{name} is out of order after {last}")
        last = offset_of(message)
        read[last] = (message.key() or b"", message.value())
    raise Failure(f"a consumer never reached the end of {name}")


class Follower(Client):
    """A member of a group. It may be given a record again after a kill, but must miss none."""

    def __init__(self, topic: str, bootstrap: str, partitions: int) -> None:
        super().__init__(topic, bootstrap)
        self.positions = [0] * partitions

    def work(self) -> None:
        consumer = self.consumer({"auto.commit.interval.ms": 1000})
        consumer.subscribe([self.topic])
        while not self.stopping.is_set():
            for message in consumer.consume(1000, TICK):
                if message.error() is not None:
                    continue
                index, offset = message.partition() or 0, offset_of(message)
                due = self.positions[index]
                expect(offset <= due, f"the group missed {self.topic}-{index}@{due}")
                self.positions[index] = max(due, offset + 1)
        consumer.close()
