"""More partitions, and more segments, than memory would hold."""

import os
import struct
from pathlib import Path

from kit.process import expect, wait_for
from kit.trial import TIME, Trial
from kit.wire import batch, crc32c

from .keys import expect_live, of_distinct_keys, of_one_key

# As docs/format.md has them: a segment's blob with its padding, and a frame's header after its CRC.
FIRST_FRAME = 32
FRAME = struct.Struct("<iQQqIIqqIIII")
# The broker looks at a segment's age twice a second.
ROLL_MS = 500


def many_partitions(trial: Trial) -> None:
    """6,000 small partitions with a rule, or as many as are not refused, and a restart"""
    wanted = trial.sized(6000)
    each = min(wanted, 500)
    trial.start(128)
    topics = [f"t{n}" for n in range(wanted // each) if trial.create(f"t{n}", each, {"whittle.keep": 1})]
    expect(bool(topics), "every topic was refused")
    with trial.timing(10 * each * len(topics)):
        for topic in topics:
            trial.spread(topic, each, of_distinct_keys(0, 10, 100))
    trial.stop()
    trial.resume()


def repeat_segment(first: Path, count: int) -> None:
    """Makes a log of one batch into one of `count` segments, as hours under segment.ms=1 would leave it."""
    stored = first.read_bytes()
    salt = int.from_bytes(stored[24:28], "little")
    term, *_, append_ms, timestamp, head_size, body_size, _, body_crc = FRAME.unpack_from(stored, FIRST_FRAME + 4)
    payload = stored[FIRST_FRAME + 4 + FRAME.size :][: head_size + body_size]
    for n in range(count):
        # The head ends with the batch's offset and 13 more bytes.
        head = payload[: head_size - 21] + n.to_bytes(8) + payload[head_size - 13 : head_size]
        times = (append_ms - (count - n) * ROLL_MS, timestamp)
        header = FRAME.pack(term, n + 1, n, n, 1, 1, *times, head_size, body_size, crc32c(head), body_crc)
        frame = crc32c(header, salt).to_bytes(4, "little") + header + head + payload[head_size:]
        first.with_name(f"{n + 1:020}-0.seg").write_bytes(stored[:FIRST_FRAME] + frame)
    os.sync()


def tiny_segments(trial: Trial) -> None:
    """a start on 10,000 segments of one record each, and writes under segment.ms=1 until they are merged"""
    count, more = trial.sized(10_000), trial.sized(100)
    trial.start(512)
    trial.must_create("t", 1, {})
    trial.spread("t", 1, batch([(b"k", b"the-first-segment", {})]))
    trial.stop()
    (first,) = (path for path in trial.broker.directory.rglob("*.seg") if b"the-first-segment" in path.read_bytes())
    repeat_segment(first, count)
    with trial.timing(1):
        trial.resume()
        trial.note_peaks()
        trial.broker.alter("t", "segment.ms=1")
        for _ in range(more):
            trial.spread("t", 1, of_one_key(1))
        wait_for("the merges", lambda: len(os.listdir(first.parent)) < 2500, pause=1, limit=240)
    # Merging eases off once few are left, so only those that it has taken count.
    trial.figures[TIME] /= max(1, count + more - len(list(first.parent.glob("*.seg"))))
    expect_live(trial, count + more)
