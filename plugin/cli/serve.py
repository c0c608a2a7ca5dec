"""`gpu-dra serve`, also known as `gpu-kubelet-plugin`."""

import gc
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from plugin.cli import flags
from plugin.cli.parsing import Flag, Parser, UsageError, parse_flags
from plugin.config import gates
from plugin.config.settings import Settings
from plugin.model.xids import TABLE, Action
from plugin.runtime import logs
from plugin.runtime.signals import stop_signal

log = logging.getLogger(__name__)

_EVERY_XID = re.compile(r"\b(all|xids)\b", re.IGNORECASE)


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Serve this node's NVIDIA GPUs to the kubelet.")
    settings = read_settings(parser, (*flags.SERVE, *flags.DEVICE_PLUGIN), flags.INERT, argv)
    if not settings.node_name:
        raise UsageError("the node's name is missing; set --node-name or NODE_NAME")
    if settings.passthrough == "on-demand" and not settings.enabled("PassthroughSupport"):
        raise UsageError("--passthrough=on-demand contradicts PassthroughSupport=false; drop one")
    if settings.default_role.is_shared and settings.feature_gates.get("ConsumableShares") is False:
        raise UsageError("--consumable-shares contradicts ConsumableShares=false; drop one")
    if settings.feature_gates.get("PassthroughSupport") and settings.passthrough == "prebound":
        log.info(
            "PassthroughSupport=true offers only GPUs that are already on vfio-pci; set "
            "--passthrough=on-demand to have others switched"
        )
    serve_and_exit(settings)


def read_settings(
    parser: Parser, live: Sequence[Flag], inert: Sequence[Flag], argv: Sequence[str]
) -> Settings:
    """Also sets up the log, and says there which settings have no effect."""
    values, given = parse_flags(parser, (*live, *flags.LOGGING, *inert), argv, os.environ)
    fields = frozenset(flag.field for flag in live if flag.name in given)
    settings = Settings(**{flag.field: values[flag.field] for flag in live}, given=fields)
    settings = _with_health_variables(settings)
    logs.configure(values["logging_format"], values["v"])
    idle = [f"--{flag.name}" for flag in inert if flag.name in given]
    idle += [gate for gate in settings.feature_gates if gate in gates.INERT]
    if idle:
        log.info("these settings have no effect here: %s", ", ".join(idle))
    return settings


def _with_health_variables(settings: Settings) -> Settings:
    """NVIDIA's device plugin has two variables for health that have no flag."""
    disabled = os.environ.get("DP_DISABLE_HEALTHCHECKS", "")
    enabled = os.environ.get("DP_ENABLE_HEALTHCHECKS", "")
    skipped, counted = flags.xid_list(disabled), flags.xid_list(enabled)
    feature_gates = settings.feature_gates
    if _EVERY_XID.search(enabled):
        skipped = ()
    elif _EVERY_XID.search(disabled) and counted:
        skipped = tuple(range(1000))
    elif _EVERY_XID.search(disabled):
        skipped = ()
        feature_gates = feature_gates | {"NVMLDeviceHealthCheck": False}
    fatal = {x: Action.REBOOT if x in TABLE[Action.REBOOT] else Action.RESET for x in counted}
    return replace(
        settings,
        feature_gates=feature_gates,
        additional_xids_to_ignore=settings.additional_xids_to_ignore + skipped,
        xid_actions=fatal | settings.xid_actions,
    )


def serve_and_exit(settings: Settings) -> NoReturn:
    # First, because PID 1 drops the signals that it does not handle.
    stopping = stop_signal(on_hangup=settings.with_dra)
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # Imports make no garbage.

    def on_started() -> None:
        gc.freeze()  # So that no collection in the middle of a claim walks all that was imported.
        gc.set_threshold(*thresholds)

    from plugin.daemon.main import serve  # Late, so that --help and a bad flag answer at once.

    serve(settings, stopping, on_started)
    sys.stderr.flush()
    os._exit(0)  # An orderly exit would wait for any thread that a GPU has hung.
