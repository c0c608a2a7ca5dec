"""Asks a daemon what Prometheus and the kubelet's probes would."""

import socket
import urllib.error
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Probes:
    def __init__(self):
        self.http_port, self.grpc_port = free_port(), free_port()
        self.flags = (
            f"--http-endpoint=127.0.0.1:{self.http_port}",
            f"--healthcheck-port={self.grpc_port}",
        )

    def get(self, path):
        """The status and the body; 0 if nothing listens."""
        try:
            with _direct.open(f"http://127.0.0.1:{self.http_port}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def is_alive(self, service="liveness"):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"127.0.0.1:{self.grpc_port}", options) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            answer = health_pb2_grpc.HealthStub(channel).Check(request, 30, wait_for_ready=True)
        return answer.status == answer.SERVING
