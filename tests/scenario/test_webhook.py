"""`gpu-dra webhook`, over real TLS."""

import http.client
import json
import shutil
import ssl
import subprocess
import sys

import pytest

from plugin.kube.webhook import PATH
from plugin.sim.sandbox import opaque
from tests.support.probes import free_port
from tests.support.tiers import require
from tests.support.waiting import wait_for

BAD, GOOD = opaque("GpuConfig", shareing={}), opaque("GpuConfig")
SPECS = {
    "ResourceClaim": lambda config: {"devices": {"config": config}},
    "ResourceClaimTemplate": lambda config: {"spec": {"devices": {"config": config}}},
    "DeviceClass": lambda config: {"config": config},
}


class Webhook:
    def __init__(self, folder):
        self.certificate, self.key, self.port = folder / "tls.crt", folder / "tls.key", free_port()

    def issue_certificate(self):
        require(shutil.which("openssl"), "needs openssl")
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=w"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        files = ["-keyout", self.key, "-out", self.certificate]
        subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)

    def send(self, method, path, body=None, headers=None):
        context = ssl.create_default_context(cafile=self.certificate)
        client = http.client.HTTPSConnection("127.0.0.1", self.port, context=context, timeout=30)
        try:
            client.request(method, path, body, headers or {})
            response = client.getresponse()
            return response.status, response.read().decode()
        except ConnectionRefusedError:
            return 0, ""
        finally:
            client.close()

    def review(self, kind, config, old=None):
        request = {"uid": "42", "object": {"kind": kind, "spec": SPECS[kind](config)}}
        request["oldObject"] = old and {"kind": kind, "spec": SPECS[kind](old)}
        response = json.loads(self.send("POST", PATH, json.dumps({"request": request}))[1])
        assert response["response"]["uid"] == "42"
        return response["response"]


@pytest.fixture(scope="module")
def webhook(tmp_path_factory):
    webhook = Webhook(tmp_path_factory.mktemp("tls"))
    webhook.issue_certificate()
    flags = f"--tls-cert-file={webhook.certificate}", f"--tls-private-key-file={webhook.key}"
    process = subprocess.Popen(
        [sys.executable, "-m", "plugin", "webhook", f"--port={webhook.port}", *flags]
    )
    try:
        wait_for(lambda: webhook.send("GET", "/readyz")[0] == 200, "the webhook")
        yield webhook
    finally:
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize("kind", SPECS)
def test_bad_configuration_is_rejected_with_its_place(webhook, kind):
    foreign = {"opaque": {"driver": "other.example", "parameters": 1}}
    assert webhook.review(kind, [GOOD, foreign])["allowed"]
    response = webhook.review(kind, [GOOD, BAD])
    assert not response["allowed"]
    assert "config[1]: invalid GpuConfig: unknown field `shareing`" in response["status"]["message"]


def test_a_stored_fault_does_not_block_an_update(webhook):
    assert webhook.review("ResourceClaim", [BAD], old=[BAD])["allowed"]
    assert not webhook.review("DeviceClass", [BAD], old=[GOOD])["allowed"]


@pytest.mark.parametrize(
    ("body", "headers", "code", "says"),
    [
        (None, {"Content-Length": str(3 * 2**20 + 1)}, 413, "over 3 MiB"),
        (b'{"request":{"uid":"1","object":' + b"[" * 100_000, None, 400, "nested too deeply"),
        (b"{}", None, 400, "not an AdmissionReview"),
        (b'{"request":{"uid":"\xff"}}', None, 400, "not an AdmissionReview"),
    ],
    ids=["large", "deep", "empty", "binary"],
)
def test_a_bad_body_is_refused(webhook, body, headers, code, says):
    status, text = webhook.send("POST", PATH, body, headers)
    assert status == code and says in text


def test_a_renewed_certificate_is_served_and_half_of_one_is_not(webhook):
    webhook.issue_certificate()
    assert webhook.send("GET", "/readyz")[0] == 200
    webhook.key.write_text("")
    assert webhook.send("GET", "/readyz")[0] == 200
