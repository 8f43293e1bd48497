"""The command line of perf/run."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from loads import LOADS
from rows import ROWS

from .process import Failure
from .results import HEADER, table_lines
from .rig import Rig, say

ROOT = Path(__file__).resolve().parents[2]


def arguments() -> argparse.Namespace:
    width = max(map(len, ROWS))
    listing = "".join(f"\n  {name:<{width}}  {row.summary}" for name, row in ROWS.items())
    loads = "".join(f"\n  {name}: {load.__doc__}" for name, load in LOADS.items())
    parser = argparse.ArgumentParser(
        description="Measures whittle, Apache Kafka (from KAFKA_HOME) and the floor in alternation.",
        epilog=f"rows:{listing}\n\nloads of the row bounded, each also run at ten times this size:{loads}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="the rows to measure (default: all)")
    add("--rounds", type=int, default=3, help="runs of each contender (default: 3)")
    add("--seconds", type=float, default=5, help="the length of a timed run (default: 5)")
    add("--scale", type=float, default=1, help="the share of each stated volume (default: 1)")
    add("--load", action="append", default=[], choices=LOADS, metavar="LOAD", help="only this load of `bounded`")
    add("--short", action="store_true", help="1 round, 1 second and a fiftieth of the volumes")
    add("--dir", type=Path, default=ROOT / "target" / "perf", help="for data and results")
    add("--binary", type=Path, help="a whittle binary (default: build the release)")
    add("--report", action="store_true", help="measure nothing; print the stored results")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}")
    if options.short:
        options.rounds, options.seconds, options.scale = 1, 1, 0.02
    if min(options.rounds, options.seconds, options.scale) <= 0:
        parser.error("--rounds, --seconds and --scale must be above 0")
    return options


def kafka_home() -> Path | None:
    if not (home := os.environ.get("KAFKA_HOME")):
        say("KAFKA_HOME is not set, so Kafka is skipped.")
        return None
    if not (Path(home) / "bin" / "kafka-server-start.sh").exists():
        sys.exit(f"KAFKA_HOME is {home!r}, which has no bin/kafka-server-start.sh")
    return Path(home).resolve()


def measure(options: argparse.Namespace, names: list[str], results: Path) -> list[str]:
    """Stores each row's samples. Gives the rows that failed."""
    binary = options.binary or ROOT / "target" / "release" / "whittle"
    if not options.binary:
        subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    if not os.access(binary, os.X_OK):
        sys.exit(f"{binary} is not a program")
    home = kafka_home()
    scratch = Path(tempfile.mkdtemp(prefix="data-", dir=results.parent))
    rig = Rig(binary.resolve(), scratch, results, home, options.rounds, options.seconds, options.scale, options.load)
    failed = []
    try:
        for name in names:
            say(f"{name}: {ROWS[name].summary}")
            started = time.monotonic()
            stored = results / f"{name}.json"
            stored.unlink(missing_ok=True)
            try:
                samples = ROWS[name].measure(rig)
            except (Failure, subprocess.TimeoutExpired) as failure:
                say(f"  FAILED: {failure}")
                failed.append(name)
                rig.stop_kafka()
                continue
            stored.write_text(json.dumps({"scale": rig.scale, "samples": samples}))
            say(f"  took {time.monotonic() - started:.0f} s")
    finally:
        rig.stop_kafka()
        shutil.rmtree(scratch)
    return failed


def main() -> None:
    options = arguments()
    names = options.rows or list(ROWS)
    results = options.dir.resolve() / "results"
    results.mkdir(parents=True, exist_ok=True)
    # As an exception, a request to stop ends the brokers and removes their data.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = [] if options.report else measure(options, names, results)
    except KeyboardInterrupt:
        sys.exit("interrupted")
    print(HEADER)
    for name in names:
        if (file := results / f"{name}.json").exists():
            stored = json.loads(file.read_text())
            label = name if stored["scale"] == 1 else f"{name}, at scale {stored['scale']:g}"
            for line in table_lines(label, stored["samples"], ROWS[name].targets):
                print(line)
    if failed:
        sys.exit(f"these rows failed: {', '.join(failed)}")
