"""Medians, and the table of them."""

import math
import statistics
from dataclasses import dataclass

from tests.rigs.bench.scenarios import Samples


@dataclass(frozen=True)
class Summary:
    n: int
    p50: float
    p99: float
    round_p50s: list[float]


Results = dict[str, dict[str, Summary]]


def summarize(rounds: list[Samples]) -> dict[str, Summary]:
    summaries = {}
    for metric in rounds[0]:
        pooled = sorted(value for samples in rounds for value in samples[metric])
        summaries[metric] = Summary(
            n=len(pooled),
            p50=statistics.median(pooled),
            p99=pooled[math.ceil(0.99 * len(pooled)) - 1],
            round_p50s=[statistics.median(samples[metric]) for samples in rounds],
        )
    return summaries


def short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def ratio(ours: Summary, base: Summary) -> str:
    by_round = [a / b for a, b in zip(ours.round_p50s, base.round_p50s, strict=True)]
    return f"{ours.p50 / base.p50:.3f}x [{min(by_round):.3f}-{max(by_round):.3f}]"


def render_table(results: Results) -> str:
    baseline, *others = results
    rows = [["metric", "n"]]
    for name in results:
        rows[0] += [f"{name} p50 [rounds]", "p99"]
    rows[0] += [f"{name}/{baseline} [rounds]" for name in others]
    for metric, base in results[baseline].items():
        row, ratios = [metric, str(base.n)], []
        for name, summaries in results.items():
            s = summaries.get(metric)
            if s:
                spread = f"{short(min(s.round_p50s))}-{short(max(s.round_p50s))}"
                row += [f"{short(s.p50)} [{spread}]", short(s.p99)]
            else:
                row += ["-", "-"]
            if name != baseline:
                ratios.append(ratio(s, base) if s and all(base.round_p50s) else "-")
        rows.append(row + ratios)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )
