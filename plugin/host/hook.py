"""The nvidia-cdi-hook that our image may bring. Runtimes run hooks from the host."""

import logging
from pathlib import Path

from cdi.files import ensure_content

log = logging.getLogger(__name__)

_IN_IMAGE = Path("/usr/bin/nvidia-cdi-hook")


def export_hook(data_dir: Path, source: Path = _IN_IMAGE) -> str:
    """Copy it to where the host sees it, and return that path; empty if there is none."""
    target = data_dir / source.name
    try:
        ensure_content(target, source.read_bytes(), mode=0o755)
    except OSError as error:
        if source.exists():
            log.warning("cannot copy %s to %s: %s", source, data_dir, error.strerror)
        return ""
    return str(target)
