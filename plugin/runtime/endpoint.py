"""Serves `/readyz` and the metrics on `--http-endpoint`."""

from collections import Counter

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from plugin.runtime import metrics
from plugin.runtime.http import HttpServer, Reply, listen, text
from plugin.runtime.status import Status


def serve_endpoint(address: tuple[str, int], metrics_path: str, status: Status) -> None:
    """Start serving in the background. Raises OSError if the address cannot be bound."""
    metrics.ready.source = lambda: {(): status.summary().ready}
    metrics.problems.source = lambda: Counter((problem.reason,) for problem in status.problems)

    def readyz(_body: bytes) -> Reply:
        summary = status.summary()
        return text(200 if summary.ready else 503, *summary.lines)

    def scrape(_body: bytes) -> Reply:
        return Reply(200, generate_latest(), CONTENT_TYPE_PLAIN_0_0_4)

    HttpServer(listen(*address), {f"GET {metrics_path}": scrape, "GET /readyz": readyz}).start()
