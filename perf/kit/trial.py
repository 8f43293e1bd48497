"""One load at one size on brokers of its own, and what they used for it."""

import re
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from .brokers import Broker
from .process import Server, Word, expect, wait_for
from .results import Figures
from .rig import Rig
from .wire import Connection

RSS = "peak RSS, % of --memory"
TIME = "CPU µs a record"
STALL = "longest stall, ms"
REFUSED = "refusals"

# MESSAGE_TOO_LARGE, POLICY_VIOLATION and INVALID_RECORD, which say that a limit was crossed.
REFUSALS = {10, 44, 87}
# UNKNOWN_TOPIC_OR_PARTITION, LEADER_NOT_AVAILABLE, NOT_LEADER_OR_FOLLOWER and NOT_ENOUGH_REPLICAS.
ELSEWHERE = {3, 5, 6, 19}


class Trial:
    broker: Broker
    memory_mib: int

    def __init__(self, rig: Rig, factor: float, cleanup: ExitStack) -> None:
        self.rig, self.factor, self.cleanup = rig, factor, cleanup
        self.figures: Figures = {RSS: 0, STALL: 0, REFUSED: 0}
        self.connections: dict[int, Connection] = {}
        # The node that last took a batch for each partition.
        self.leaders: dict[tuple[str, int], int] = {}
        self.cpu_of_killed = 0.0

    def sized(self, count: int) -> int:
        return max(1, round(count * self.factor * self.rig.scale))

    def start(self, memory_mib: int, *flags: Word, nodes: int = 1, shards: int = 2) -> None:
        self.memory_mib = memory_mib
        brokers = self.rig.whittle(nodes, f"{memory_mib}MiB", "--shards", shards, *flags)
        self.broker = self.cleanup.enter_context(brokers)

    def connect(self, node: int = 0) -> Connection:
        connection = Connection(self.broker.nodes[node].port)
        self.cleanup.callback(connection.close)
        return connection

    def connection(self, node: int = 0) -> Connection:
        if node not in self.connections:
            self.connections[node] = self.connect(node)
        return self.connections[node]

    def accepted(self, errors: list[int]) -> int:
        """Counts those that are no error. Only a refusal may be among the others."""
        expect(set(errors) <= {0, *REFUSALS}, f"the broker answered with the errors {set(errors)}")
        self.figures[REFUSED] += len(errors) - errors.count(0)
        return errors.count(0)

    def create(self, topic: str, partitions: int, configs: Mapping[str, object]) -> bool:
        """With a replica on every node. Says whether it was not refused."""
        error = self.connection().create_topic(topic, partitions, len(self.broker.nodes), configs)
        return self.accepted([error]) == 1

    def must_create(self, topic: str, partitions: int, configs: Mapping[str, object]) -> None:
        expect(self.create(topic, partitions, configs), f"a topic of {partitions} partition(s) was refused")

    def spread(self, topic: str, partitions: int, batch: bytes) -> None:
        """Stores the batch in each partition, wherever that is led."""
        pending, at_once = set(range(partitions)), max(1, (8 << 20) // len(batch))
        nodes = self.broker.nodes

        def try_each() -> bool:
            for number, node in enumerate(nodes):
                here = [index for index in sorted(pending) if self.leaders.get((topic, index), 0) == number]
                for at in range(0, len(here), at_once):
                    some = here[at : at + at_once]
                    errors = [6] * len(some)
                    if node.process.poll() is None:
                        errors = self.connection(number).produce({topic: dict.fromkeys(some, batch)})
                    expect(set(errors) <= {0, *ELSEWHERE}, f"the broker answered with the errors {set(errors)}")
                    for index, error in zip(some, errors, strict=True):
                        if error:
                            self.leaders[topic, index] = (number + 1) % len(nodes)
                        else:
                            pending.remove(index)
            return not pending

        wait_for("a leader of each partition", try_each, limit=120)

    def cpu_seconds(self) -> float:
        return self.cpu_of_killed + sum(node.cpu_seconds() for node in self.running())

    @contextmanager
    def timing(self, records: int) -> Iterator[None]:
        """Divides the CPU time that all nodes use during the block by `records`."""
        before = self.cpu_seconds()
        yield
        self.figures[TIME] = (self.cpu_seconds() - before) * 1e6 / records

    def running(self) -> list[Server]:
        return [node for node in self.broker.nodes if node.process.returncode is None]

    def metric(self, node: Server, name: str) -> list[float]:
        address = node.command[node.command.index("--admin-listen") + 1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}/metrics", timeout=120) as answer:
            values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", answer.read().decode(), re.MULTILINE)
        expect(bool(values), f"the broker has no metric {name}")
        return [float(value) for value in values]

    def note_peaks(self) -> None:
        for node in self.running():
            stall_ms = max(self.metric(node, "whittle_shard_longest_stall_seconds")) * 1000
            self.figures[STALL] = max(self.figures[STALL], stall_ms)
            self.figures[RSS] = max(self.figures[RSS], node.peak_rss_mib() / self.memory_mib * 100)

    def stop(self, number: int = 0, *, cleanly: bool = False) -> None:
        node = self.broker.nodes[number]
        self.note_peaks()
        self.cpu_of_killed += node.cpu_seconds()
        self.connections.pop(number, None)
        if cleanly:
            node.process.terminate()
            node.process.wait(timeout=300)
        node.kill()
        # The kernel lets go of a dead process's rings, and so of its ports and its lock, a moment later.
        time.sleep(0.5)

    def resume(self, number: int = 0) -> None:
        self.broker.nodes[number].start()
        self.broker.nodes[number].await_port()
