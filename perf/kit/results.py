"""Samples, the targets that they are held to, and the table that shows both."""

from dataclasses import dataclass
from statistics import median

# By figure, such as "MB/s".
Figures = dict[str, float]
# By figure and contender, one value a round.
Samples = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Target:
    """A bound on the median of a figure, or on its ratio to the median of `versus`."""

    figure: str
    versus: str | None = None
    at_least: float | None = None
    at_most: float | None = None
    subject: str = "whittle"

    def judge(self, samples: Samples) -> str:
        series = samples.get(self.figure, {})
        bound = f"at least {self.at_least:g}" if self.at_least else f"at most {self.at_most:g}"
        name = f"{self.subject} / {self.versus}" if self.versus else self.subject
        if self.subject not in series or (self.versus and self.versus not in series):
            return f"{name} not measured ({bound})"
        value = median(series[self.subject])
        if self.versus:
            base = median(series[self.versus])
            value = value / base if base else float("inf")
        met = value >= self.at_least if self.at_least else value <= (self.at_most or 0)
        return f"{name} = {number(value)} ({bound}: {'met' if met else 'MISSED'})"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values: list[float]) -> str:
    if min(values) == max(values):
        return number(values[0])
    return f"{number(median(values))} ({number(min(values))}-{number(max(values))})"


HEADER = "| row | figure | median (least-most) | targets |\n| --- | --- | --- | --- |"


def table_lines(row: str, samples: Samples, targets: list[Target]) -> list[str]:
    lines = []
    for figure, series in samples.items():
        values = "; ".join(f"{name} {spread(rounds)}" for name, rounds in series.items())
        verdicts = "; ".join(t.judge(samples) for t in targets if t.figure == figure)
        lines.append(f"| {row} | {figure} | {values} | {verdicts} |")
    return lines
