"""Watches the daemon's writes to sysfs, each of which is one run of the `tee` on its PATH."""

import shutil

from plugin.sim.sandbox import Sandbox

_TEE = """\
#!/bin/sh
read -r value
echo "$1 $value" >>{folder}/log
count=$(wc -l <{folder}/log)
if [ "$1 $value" = "$(cat {folder}/fail 2>/dev/null)" ]; then
    rm {folder}/fail
    echo "tee: $1: Input/output error" >&2
    exit 1
fi
[ ! -e {folder}/kill-$count ] || trap 'kill -KILL $PPID' EXIT
echo "$value" | {tee} "$1"
"""


class Writes:
    def __init__(self, sandbox: Sandbox) -> None:
        """Takes effect when the daemon next starts."""
        self._folder = sandbox.log_file.with_name("writes")
        self._folder.mkdir()
        (self._folder / "log").touch()
        self._sysfs = sandbox.environment.get("SYSFS_ROOT", "/sys")
        path = sandbox.environment["PATH"]
        wrapper = self._folder / "tee"
        wrapper.write_text(_TEE.format(folder=self._folder, tee=shutil.which("tee", path=path)))
        wrapper.chmod(0o755)
        sandbox.environment["PATH"] = f"{self._folder}:{path}"

    def started(self, address: str = "") -> list[str]:
        """Each write that has begun, as `PATH VALUE`; or those that concern one function."""
        return [line for line in (self._folder / "log").read_text().splitlines() if address in line]

    def fail_bind(self, address: str, driver: str) -> None:
        """Once."""
        (self._folder / "fail").write_text(f"{self._sysfs}/bus/pci/drivers/{driver}/bind {address}")

    def kill_daemon_after(self, nth: int) -> None:
        """Counting from now, and from 1. That write takes effect, unknown to the daemon."""
        (self._folder / f"kill-{len(self.started()) + nth}").touch()
