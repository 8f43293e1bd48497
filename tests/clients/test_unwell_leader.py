"""Three nodes, of which the first has an ext4 file system of its own that freezes or fills."""

import os
import time
from contextlib import contextmanager

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from broker import cluster, eventually, run

MIB = 1 << 20
RESERVE = 32 * MIB
TOPICS = ("busy", "idle")

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/dev/loop-control"), reason="it needs root and a loop device"
)


@pytest.fixture
def nodes(tmp_path):
    image, disk = tmp_path / "image", tmp_path / "disk"
    disk.mkdir()
    run("mkfs.ext4", "-q", "-m0", "-b4096", image, "256M")
    run("mount", "-o", "loop", image, disk)
    try:
        with cluster(tmp_path, f"--min-free-space={RESERVE}") as running:
            first = running[0]
            first.kill()
            run("mv", first.home / "data", disk / "data")
            (first.home / "data").symlink_to(disk / "data")
            first.start()
            yield running
    finally:
        run("umount", "--lazy", disk)
        image.unlink()


@contextmanager
def frozen(disk):
    run("fsfreeze", "--freeze", disk)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", disk)


@contextmanager
def full(disk):
    found = os.statvfs(disk)
    run("fallocate", "--length", str(found.f_bavail * found.f_frsize - RESERVE * 3 // 4), disk / "ballast")
    yield
    (disk / "ballast").unlink()


@pytest.mark.parametrize("fault", [frozen, full])
def test_a_leader_hands_everything_over_until_its_disk_is_well(nodes, tmp_path, fault):
    settings = {"bootstrap.servers": nodes[1].address, "log_level": 0}
    admin, producer = AdminClient(settings), Producer({**settings, "enable.idempotence": True})
    for created in admin.create_topics([NewTopic(it, 1, replica_assignment=[[1, 2, 3]]) for it in TOPICS]).values():
        created.result(30)

    def leaders():
        """Of both topics, and of the metadata."""
        found = admin.list_topics(timeout=10)
        return {found.controller_id, *(found.topics[it].partitions[0].leader for it in TOPICS)}

    def send(value):
        errors = []
        producer.produce("busy", value, on_delivery=lambda error, _: errors.append(error))
        assert (producer.flush(20), errors) == (0, [None])

    eventually(lambda: leaders() == {1}, "the first node leads")
    send("before")
    with fault(tmp_path / "disk"):
        producer.produce("busy", "in flight")
        producer.poll(0)
        eventually(lambda: leaders() <= {2, 3}, "the others lead", 10)
        send("during")
        # That is longer than a preferred leader waits for its turn.
        for _ in range(12):
            time.sleep(1)
            assert leaders() <= {2, 3}
        assert 'whittle_disk_unwell{shard="0"} 1' in nodes[0].http("/metrics")
        eventually(lambda: nodes[0].is_ready() == (fault is full), "only a hung node is not ready")
    eventually(lambda: leaders() == {1}, "the first node leads again")
    send("after")
    stored = run("kcat", "-C", "-b", nodes[0].address, "-t", "busy", "-e", "-q").splitlines()
    assert stored == ["before", "in flight", "during", "after"]
