"""`nvidia-device-plugin`: runs the daemon without DRA, under that program's flags."""

from dataclasses import replace

from plugin.cli import flags
from plugin.cli.parsing import Parser
from plugin.cli.serve import read_settings, serve_and_exit


def run(prog: str, argv: list[str]) -> int:
    parser = Parser(prog, "Serve this node's NVIDIA GPUs as nvidia.com/gpu, with no API server.")
    shared = (replace(flag, **flags.NVIDIA_SPELLINGS.get(flag.name, {})) for flag in flags.SERVE)
    live = (*flags.DEVICE_PLUGIN, flags.FAIL_ON_INIT_ERROR, *shared)
    settings = read_settings(parser, live, (*flags.DEVICE_PLUGIN_INERT, *flags.INERT), argv)
    plugins = settings.kubelet_plugins_directory_path
    if "kubelet_plugins_directory_path" not in settings.given and not plugins.is_dir():
        # NVIDIA's manifests do not mount that folder. The kubelet leaves subfolders of this one.
        plugins = settings.device_plugin_dir
    serve_and_exit(replace(settings, with_dra=False, kubelet_plugins_directory_path=plugins))
