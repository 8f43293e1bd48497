"""A broker on a small ext4 file system of its own, which fills."""

import os
from contextlib import suppress

import pytest
from confluent_kafka import KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from broker import Broker, eventually, run

MIB = 1 << 20
RESERVE = 32 * MIB

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/dev/loop-control"), reason="it needs root and a loop device"
)


@pytest.fixture
def broker(tmp_path):
    image, data = tmp_path / "image", tmp_path / "data"
    data.mkdir()
    run("mkfs.ext4", "-q", "-m0", "-b4096", image, "256M")
    run("mount", "-o", "loop", image, data)
    try:
        with Broker(tmp_path, f"--min-free-space={RESERVE}") as running:
            yield running
    finally:
        run("umount", "--lazy", data)
        image.unlink()


def free_bytes(broker):
    found = os.statvfs(broker.home / "data")
    return found.f_bavail * found.f_frsize


class Client:
    def __init__(self, broker):
        settings = {"bootstrap.servers": broker.address, "log_level": 0}
        self.broker, self.admin = broker, AdminClient(settings)
        self.producer = Producer({**settings, "retries": 0, "linger.ms": 0, "reconnect.backoff.max.ms": 100})

    def send(self, topic, value=b"x" * (MIB // 2), **more):
        """Gives the error, if there is one."""
        errors = []
        self.producer.produce(topic, value, on_delivery=lambda error, _: errors.append(error), **more)
        assert self.producer.flush(60) == 0
        return errors[0]

    def fill(self, topic):
        """Gives how many records it took."""
        for count in range(1000):
            if error := self.send(topic):
                assert error.code() == KafkaError.KAFKA_STORAGE_ERROR
                assert free_bytes(self.broker) > RESERVE / 2
                return count
        raise AssertionError("the disk never fills")

    def resumes(self, topic):
        eventually(lambda: self.send(topic) is None, "writes resume")

    def offsets(self, topic):
        return run("kcat", "-C", "-b", self.broker.address, "-t", topic, "-e", "-q", "-f", "%o\n").split()


def test_each_way_to_free_space_works_when_the_disk_is_full(broker):
    client = Client(broker)
    for topic in ("a", "b", "c", "d"):
        broker.create_topic(topic)
    stored = client.fill("a")
    assert stored > 200
    broker.crash_and_restart()
    assert len(client.offsets("a")) == stored
    deleted = client.admin.delete_records([TopicPartition("a", 0, stored)])
    assert [future.result(30).low_watermark for future in deleted.values()] == [stored]

    client.resumes("b")
    client.fill("b")
    assert client.send("b", b"snapshot", headers={"whittle.purge.before": "self"}) is None

    client.resumes("c")
    client.fill("c")
    client.admin.delete_topics(["c"])["c"].result(30)
    client.resumes("d")
    assert len(client.offsets("b")) == 1


def test_a_sweep_frees_a_full_disk_whose_segments_are_larger_than_the_space_left(broker):
    client = Client(broker)
    broker.create_topic("t", config={"max.compaction.lag.ms": "1000"})
    stored = client.fill("t")
    kept = range(0, stored, 10)
    holes = [("whittle.delete", f"{at + 1}-{min(at + 9, stored - 1)}") for at in kept if at + 1 < stored]
    assert client.send("t", b"marker", headers=holes) is None
    eventually(lambda: free_bytes(broker) > 4 * RESERVE, "the sweep frees the space")
    assert client.offsets("t") == [str(offset) for offset in [*kept, stored]]
    assert "No space left" not in (broker.home / "broker.log").read_text()


def test_a_broker_starts_and_serves_when_another_program_takes_the_last_block(broker):
    client, ballast = Client(broker), broker.home / "data/ballast"
    broker.create_topic("t")
    assert [client.send("t") for _ in range(5)] == [None] * 5
    broker.kill()
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        for size in (MIB, 4096):
            with suppress(OSError):
                while file.write(bytes(size)):
                    os.fsync(file.fileno())
    assert free_bytes(broker) < MIB
    broker.start()
    assert len(client.offsets("t")) == 5
    eventually(lambda: client.send("t").code() == KafkaError.KAFKA_STORAGE_ERROR, "a produce is refused")
    ballast.unlink()
    client.resumes("t")
    assert len(client.offsets("t")) == 6
