"""The cluster's certificates and kubeconfig files."""

from .layout import API_IP, NODE_IP, NODE_NAME, PKI, STATE
from .shell import sh, write


def write_credentials() -> None:
    PKI.mkdir()

    def certificate(name: str, subject: str, *options: object) -> None:
        sh("openssl", "req", "-x509", "-days", "365", "-subj", subject, "-nodes",
           "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
           "-keyout", PKI / f"{name}.key", "-out", PKI / f"{name}.crt", *options)  # fmt: skip

    certificate("ca", "/CN=test-cluster-ca", "-addext", "keyUsage=critical,keyCertSign")
    signed = [
        "-CA",
        PKI / "ca.crt",
        "-CAkey",
        PKI / "ca.key",
        "-addext",
        "basicConstraints=CA:FALSE",
    ]
    names = f"IP:{API_IP},IP:{NODE_IP},DNS:{NODE_NAME},DNS:kubernetes.default.svc"
    certificate("server", "/CN=test-cluster", *signed, "-addext", f"subjectAltName={names}")
    sh("openssl", "genrsa", "-out", PKI / "tokens.key", "2048")

    for user, subject in {
        "admin": "/O=system:masters/CN=admin",
        "controller-manager": "/CN=system:kube-controller-manager",
        "scheduler": "/CN=system:kube-scheduler",
        "kubelet": f"/O=system:nodes/CN=system:node:{NODE_NAME}",
    }.items():
        certificate(user, subject, *signed)
        server = {"server": f"https://{API_IP}:443", "certificate-authority": f"{PKI}/ca.crt"}
        login = {"client-certificate": f"{PKI}/{user}.crt", "client-key": f"{PKI}/{user}.key"}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": login}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        write(STATE / f"{user}.kubeconfig", kubeconfig).chmod(0o600)
