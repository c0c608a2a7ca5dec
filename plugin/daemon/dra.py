"""Wires the DRA front end: the GPU driver, its plugin, and the Node's status."""

from collections.abc import Callable

from plugin.claims.adoption import Adoption
from plugin.claims.driver import GpuDriver
from plugin.claims.locks import Locks
from plugin.claims.manager import ClaimManager
from plugin.claims.recovery import recover
from plugin.claims.runner import ChangeRunner
from plugin.claims.spec_updater import SpecUpdater
from plugin.claims.specs import Specs
from plugin.claims.sweeper import Sweeper
from plugin.daemon.core import Core
from plugin.dra.plugin import DraPlugin
from plugin.dra.resource_api import ResourceApi
from plugin.dra.slices import Features
from plugin.kube.node_status import NodeStatus
from plugin.runtime.threads import Loop, spawn
from plugin.runtime.timing import Deadline

_LAST_STATUS_SECONDS = 3.0


class DraFrontEnd:
    """All that `gpu-dra serve` runs and `nvidia-device-plugin` does not."""

    def __init__(self, core: Core, on_claims_change: Callable[[], None]) -> None:
        self._core = core
        settings = core.settings.current
        node, data_dir = settings.node_name, settings.data_dir
        resources = ResourceApi(core.api())
        runner = ChangeRunner(core.steps, core.changes)
        claim_locks = Locks("claim")
        self._specs = specs = Specs(
            settings.cdi_root,
            data_dir / "dra-device-metadata",
            core.edits,
            runner.container_edits,
            pool=node,
            with_metadata=settings.enabled("DeviceMetadata"),
        )
        adoption = Adoption(
            data_dir,
            core.claims,
            core.changes,
            boot_id=core.boot_id,
            pool=node,
            namespace=settings.namespace,
        )
        self._manager = manager = ClaimManager(
            pool=node,
            fetch=resources.claim,
            inventory=core.inventory,
            store=core.claims,
            specs=specs,
            changes=core.changes,
            runner=runner,
            undo=core.undo,
            adoption=adoption,
            claim_locks=claim_locks,
            gpu_locks=core.gpu_locks,
            nvml=core.nvml,
            on_change=on_claims_change,
        )
        self._spec_updater = SpecUpdater(core.inventory, core.claims, specs, claim_locks)
        self._upkeep_loop = Loop("upkeep", self._maintain_claims)
        self._sweeper = Sweeper(
            claims=lambda: [plan.claim for plan in core.claims.plans()],
            in_use=core.pod_resources.in_use,
            proc=core.proc,
            fetch=resources.find_claim,
            pool=node,
            unprepare_if=manager.unprepare_if,
            interval=settings.base_interval * 30,
        )
        self._driver = GpuDriver(core.inventory, manager)
        self._plugin = DraPlugin(
            self._driver,
            node=node,
            resources=resources,
            registry_dir=settings.kubelet_registrar_directory_path,
            data_dir=data_dir,
            status=core.status,
            health=self._driver.health if settings.monitors_health else None,
            on_published=self._on_published,
            clock=core.clock,
        )
        self._node_status = NodeStatus(core.api(), node, core.status)

    def start(self) -> None:
        core = self._core
        recover(
            core.claims, core.changes, self._specs, core.inventory.snapshot, self._manager.release
        )
        self._plugin.start()
        self._node_status.start()
        self._upkeep_loop.start()
        self._sweeper.start()

    def wake(self) -> None:
        self._plugin.wake()
        self._upkeep_loop.wake()

    def maintain(self) -> None:
        self._plugin.maintain()
        self._upkeep_loop.wake()

    def watched_paths(self) -> list[str]:
        return self._plugin.watched_paths()

    def ping(self) -> None:
        self._plugin.ping()

    def stop(self) -> None:
        deadline = Deadline(_LAST_STATUS_SECONDS)
        last_status = spawn("last-status", lambda: self._node_status.stop(deadline))
        self._plugin.stop()
        last_status.join(_LAST_STATUS_SECONDS)

    def _maintain_claims(self) -> None:
        self._core.status.report("claims", *self._manager.maintain(), *self._spec_updater.update())

    def _on_published(self, features: Features) -> None:
        self._core.note_counters(features.counters)
        self._core.status.report("features", *self._driver.feature_problems(features))
