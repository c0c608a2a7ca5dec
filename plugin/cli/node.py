"""How a command finds the node's daemon and asks it, or else scans the node by itself."""

import argparse
import http.client
import logging
import os
import socket
from dataclasses import replace

import msgspec

from plugin.cli import flags
from plugin.cli.parsing import Parser, add_flags, flag_values, go_style
from plugin.config.settings import Settings
from plugin.host.instance import CONTROL_SOCKET
from plugin.model.errors import PluginError
from plugin.model.report import NodeReport

_FLAGS = (*flags.SERVE, *flags.DEVICE_PLUGIN)
_ANSWER_SECONDS = 5


def parse(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, Settings]:
    """Takes the daemon's flags and variables, so that in its pod it needs none."""
    add_output(parser)
    parser.epilog = "The flags and variables of `gpu-dra serve` say where things are."
    add_flags(parser, _FLAGS, hidden=True)
    options = parser.parse_intermixed_args(go_style(argv, _FLAGS))
    values, given = flag_values(_FLAGS, vars(options), os.environ)
    settings = Settings(**values, given=frozenset(name.replace("-", "_") for name in given))
    beside_kubelet = replace(settings, kubelet_plugins_directory_path=settings.device_plugin_dir)
    if not os.path.isdir(settings.data_dir) and os.path.isdir(beside_kubelet.data_dir):
        settings = replace(beside_kubelet, with_dra=False, api="device-plugin")
    logging.disable()
    return options, settings


def add_output(parser: Parser) -> None:
    parser.add_argument("-o", "--output", choices=("table", "json"), default="table")


def ask_daemon(
    settings: Settings, method: str, path: str, body: bytes | None = None
) -> bytes | None:
    """None if no daemon answers."""
    client = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as client.sock:
        try:
            client.sock.settimeout(_ANSWER_SECONDS)
            client.sock.connect(str(settings.data_dir / CONTROL_SOCKET))
            client.request(method, path, body)
            answer = (response := client.getresponse()).read()
        except PermissionError as error:
            raise PluginError(f"cannot use {settings.data_dir}; run as root") from error
        except (OSError, http.client.HTTPException):
            return None
    if response.status != http.HTTPStatus.OK:
        raise PluginError(answer.decode().strip())
    return answer


def node_report(settings: Settings) -> NodeReport:
    if answer := ask_daemon(settings, "GET", "/report"):
        try:
            return msgspec.json.decode(answer, type=NodeReport)
        except msgspec.DecodeError as error:
            raise PluginError("the daemon is of another version; use its own gpu-dra") from error
    from plugin.daemon.offline import survey  # Slow to import, and seldom needed.

    return survey(settings)
