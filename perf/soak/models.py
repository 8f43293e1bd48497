"""What each kind of topic is sent, and what one of its partitions must then hold."""

import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from kit.process import expect

KEYS = 2000
VALUE_BYTES = 500
RETAINED_BYTES = 4 << 20


@dataclass(slots=True)
class Record:
    key: bytes
    value: bytes | None
    sent: float
    marker: tuple[str, str] | None = None


class Partition:
    """Loses records only to `retention.ms`."""

    def __init__(self, name: str, retention: float, seed: int) -> None:
        self.name = name
        self.retention = retention
        self.random = random.Random(f"{seed} {name}")
        # Acknowledged, and not known to have ended. By offset, in order.
        self.live: dict[int, Record] = {}
        self.end = 0
        # Each acknowledged record comes to be counted under one fate.
        self.acknowledged = 0
        self.fates: Counter[str] = Counter()

    def configs(self) -> list[str]:
        return [f"retention.ms={self.retention * 1000:.0f}"]

    def next_record(self) -> Record:
        key = b"%d" % self.random.randrange(KEYS)
        return Record(key, self.random.randbytes(VALUE_BYTES), time.time())

    def acknowledge(self, offset: int, record: Record) -> None:
        expect(offset == self.end, f"{self.name} gave offset {offset} where {self.end} was due")
        self.admit(offset, record)

    def admit(self, offset: int, record: Record) -> None:
        self.end = offset + 1
        self.acknowledged += 1
        self.live[offset] = record

    def finish(self, offsets: list[int], fate: str) -> None:
        self.fates[fate] += sum(self.live.pop(offset, None) is not None for offset in offsets)

    def excuse(self, offset: int, log_start: int) -> str | None:
        """Why the broker may, at a time of its own choosing, have removed this record."""
        is_old = self.live[offset].sent <= time.time() - self.retention
        return "retention by time" if offset < log_start and is_old else None

    def audit(self, read: dict[int, tuple[bytes, bytes | None]], log_start: int) -> None:
        """Compares all that a consumer was given with what it had to be given."""
        for offset, (key, value) in read.items():
            record = self.live.get(offset)
            expect(record is not None, f"{self.name}@{offset} has ended or was never acknowledged")
            if record:
                expect((record.key, record.value) == (key, value), f"{self.name}@{offset} differs")
        for offset in [offset for offset in self.live if offset not in read]:
            fate = self.excuse(offset, log_start)
            expect(fate is not None, f"{self.name}@{offset} was acknowledged, and is lost")
            self.finish([offset], str(fate))


class Sized(Partition):
    def configs(self) -> list[str]:
        return [f"retention.bytes={RETAINED_BYTES}", "segment.bytes=1048576"]

    def excuse(self, offset: int, log_start: int) -> str | None:
        # A record that is alone in its batch takes under twice its value's size.
        has_enough = (self.end - log_start) * VALUE_BYTES * 2 >= RETAINED_BYTES
        return "retention by size" if offset < log_start and has_enough else None


class Keyed(Partition):
    """Remembers the offsets of each key."""

    def __init__(self, name: str, retention: float, seed: int) -> None:
        super().__init__(name, retention, seed)
        self.offsets: defaultdict[bytes, list[int]] = defaultdict(list)

    def admit(self, offset: int, record: Record) -> None:
        super().admit(offset, record)
        known = self.offsets[record.key]
        known[:] = [earlier for earlier in known if earlier in self.live] + [offset]

    def excuse(self, offset: int, log_start: int) -> str | None:
        return None


class Compacted(Keyed):
    def configs(self) -> list[str]:
        return ["cleanup.policy=compact", f"delete.retention.ms={self.retention * 100:.0f}"]

    def next_record(self) -> Record:
        record = super().next_record()
        if self.random.random() < 0.1:
            record.value = None
        return record

    def excuse(self, offset: int, log_start: int) -> str | None:
        record = self.live[offset]
        of_key = self.offsets[record.key]
        if offset != of_key[-1]:
            return "compaction"
        # A tombstone must outlast all that it ended.
        is_alone = not any(earlier in self.live for earlier in of_key[:-1])
        is_old = record.sent <= time.time() - self.retention / 10
        return "compaction" if record.value is None and is_alone and is_old else None


class Counted(Keyed):
    def configs(self) -> list[str]:
        return ["whittle.keep=2", "retention.ms=-1"]

    def admit(self, offset: int, record: Record) -> None:
        super().admit(offset, record)
        self.finish(self.offsets[record.key][:-2], "a count")


class Marked(Keyed):
    def configs(self) -> list[str]:
        return ["retention.ms=-1"]

    def next_record(self) -> Record:
        record, chance = super().next_record(), self.random.random()
        if chance < 0.002 and self.end > 3 * KEYS:
            record.marker = ("whittle.purge.before", f"{self.name}@{self.end - 3 * KEYS}")
        elif chance < 0.1 and self.end > 0:
            record.marker = ("whittle.delete", f"{self.name}@{self.random.randrange(self.end)}")
        elif chance < 0.3:
            record.marker = ("whittle.purge.key.keep", "2")
        return record

    def admit(self, offset: int, record: Record) -> None:
        super().admit(offset, record)
        if record.marker:
            header, number = record.marker[0], int(record.marker[1].rpartition("@")[2])
            if header == "whittle.purge.before":
                self.finish([earlier for earlier in self.live if earlier < number], "a marker")
            elif header == "whittle.delete":
                self.finish([number], "a marker")
            else:
                self.finish(self.offsets[record.key][:-number], "a marker")


class Deduplicated(Partition):
    """A third of its records repeat a key that is too young for retention to have freed it."""

    def __init__(self, name: str, retention: float, seed: int) -> None:
        super().__init__(name, retention, seed)
        self.first_copies: list[Record] = []

    def configs(self) -> list[str]:
        return [*super().configs(), "whittle.keep=first"]

    def next_record(self) -> Record:
        record = super().next_record()
        first = self.random.choice(self.first_copies or [None])
        if first and first.sent > record.sent - self.retention / 3 and self.random.random() < 0.33:
            return Record(first.key, b"a duplicate", record.sent)
        record.key = self.random.randbytes(12)
        del self.first_copies[:-KEYS]
        self.first_copies.append(record)
        return record

    def admit(self, offset: int, record: Record) -> None:
        super().admit(offset, record)
        if record.value == b"a duplicate":
            self.finish([offset], "being a duplicate")


class Transactional(Partition):
    def __init__(self, name: str, retention: float, seed: int) -> None:
        super().__init__(name, retention, seed)
        self.undecided: list[int] = []

    def acknowledge(self, offset: int, record: Record) -> None:
        # Commit and abort records take offsets too.
        expect(offset >= self.end, f"{self.name} gave offset {offset} twice")
        self.admit(offset, record)
        self.undecided.append(offset)

    def decide(self, commit: bool) -> None:
        self.finish([] if commit else self.undecided, "an abort")
        self.undecided = []


TOPICS: dict[str, type[Partition]] = {
    "timed": Partition,
    "sized": Sized,
    "compacted": Compacted,
    "counted": Counted,
    "marked": Marked,
    "deduplicated": Deduplicated,
    "transactional": Transactional,
}
