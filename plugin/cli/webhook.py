"""`gpu-dra webhook`: serves the admission webhook that rejects bad opaque configuration."""

import os

from plugin.cli import flags
from plugin.cli.parsing import Parser, UsageError, parse_flags
from plugin.kube.webhook import Certificate, serve_webhook
from plugin.runtime import logs
from plugin.runtime.signals import stop_signal


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Reject bad GPU configuration in claims, templates and classes.")
    values, _ = parse_flags(parser, (*flags.WEBHOOK, *flags.LOGGING), argv, os.environ)
    files = values["tls_cert_file"], values["tls_private_key_file"]
    if not all(files):
        raise UsageError("TLS is required; set --tls-cert-file and --tls-private-key-file")
    logs.configure(values["logging_format"], values["v"])
    stopping = stop_signal()
    serve_webhook(values["port"], Certificate(*files))
    stopping.wait()
    return 0
