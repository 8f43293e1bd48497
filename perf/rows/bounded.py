"""Loads that try to break --memory or to hold a shard, each at one size and at ten times that."""

import subprocess
import time
from contextlib import ExitStack

from kit.process import Failure
from kit.results import Samples, Target
from kit.rig import Rig, say
from kit.trial import RSS, STALL, TIME, Trial
from loads import LOADS

from .row import row

SIZES = {"1x": 1, "10x": 10}
FAILED = "failed"


def targets(load: str) -> list[Target]:
    bounds = {RSS: 100, STALL: 50, FAILED: 0}
    each = [Target(f"{load}: {figure}", at_most=bounds[figure], subject=size) for figure in bounds for size in SIZES]
    return [*each, Target(f"{load}: {TIME}", "1x", at_most=2, subject="10x")]


@row(*(target for load in LOADS for target in targets(load)))
def bounded(rig: Rig) -> Samples:
    """memory, CPU time a record and stalls under loads that grow tenfold"""
    rig.stop_kafka()
    rig.need_disk(14)
    samples: Samples = {}
    for load in rig.loads or LOADS:
        for size, factor in SIZES.items():
            started = time.monotonic()
            with ExitStack() as cleanup:
                trial = Trial(rig, factor, cleanup)
                try:
                    LOADS[load](trial)
                    trial.note_peaks()
                    figures = trial.figures
                except (Failure, OSError, subprocess.TimeoutExpired) as failure:
                    say(f"  {load} {size} FAILED: {failure}")
                    figures = {FAILED: 1}
            shown = ", ".join(f"{figure} {value:.4g}" for figure, value in figures.items())
            say(f"  {load} {size}, in {time.monotonic() - started:.0f} s: {shown}")
            for figure, value in figures.items():
                samples.setdefault(f"{load}: {figure}", {})[size] = [value]
    return samples
