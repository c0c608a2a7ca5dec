"""The DRA front end: claims, slices and the Node's status."""

import threading
from collections import Counter
from functools import partial

from plugin.claims.adoption import Adoption
from plugin.claims.changes import Changes
from plugin.claims.engine import Claims
from plugin.claims.journal import Journal, Step
from plugin.claims.locks import Locks
from plugin.claims.mig import Partitioner
from plugin.claims.mps import MpsDaemons
from plugin.claims.sharing import Tuner
from plugin.claims.specs import Specs
from plugin.claims.sweeper import Sweeper
from plugin.claims.vfio import Vfio
from plugin.daemon.core import Core
from plugin.host.binder import Binder
from plugin.host.tools import Tools
from plugin.kube.api import Api, Throttle
from plugin.kube.mps_pods import MpsPods
from plugin.kube.node_status import NodeStatus
from plugin.kube.publisher import Publisher
from plugin.kube.resources import Resources
from plugin.kubelet.dra import DraService
from plugin.kubelet.health import HealthService
from plugin.kubelet.registration import Registration
from plugin.model import DRIVER_NAME
from plugin.runtime import metrics
from plugin.runtime.threads import Loop, spawn
from plugin.runtime.timing import Deadline

_FAREWELL_SECONDS = 3.0


def _steps(core: Core, api: Api, journal: Journal) -> list[Step]:
    settings, inventory = core.settings.current, core.inventory
    binder = partial(Binder, core.sysfs.root, settings.data_dir / "writes", settings.rebind_timeout)
    tools = Tools(settings.data_dir / "driver")
    return [
        Vfio(
            journal=journal,
            inventory=inventory,
            host=core.host,
            sysfs=core.sysfs,
            proc=core.proc,
            nvml=core.nvml,
            binder=binder,
        ),
        Partitioner(journal, inventory, core.nvml),
        Tuner(journal, inventory, core.nvml, tools),
        MpsDaemons(journal, inventory, tools, settings.data_dir / "mps", MpsPods(api, settings)),
    ]


class Dra:
    def __init__(self, core: Core) -> None:
        settings, status, inventory = core.settings.current, core.status, core.inventory
        node, data_dir = settings.node_name, settings.data_dir
        api = Api(settings.kubeconfig, Throttle(settings.kube_api_qps, settings.kube_api_burst))
        resources, gpu_locks = Resources(api), Locks("GPU")
        specs = Specs(
            settings.cdi_root,
            data_dir / "dra-device-metadata",
            data_dir / "mps",
            core.edits,
            pool=node,
            with_metadata=settings.enabled("DeviceMetadata"),
        )
        journal = Journal(core.ledger, core.sysfs, core.boot_id)
        self._claims = Claims(
            pool=node,
            fetch=resources.claim,
            inventory=inventory,
            store=core.store,
            specs=specs,
            changes=Changes(journal, inventory, _steps(core, api, journal), gpu_locks, core.nvml),
            adoption=Adoption(
                data_dir,
                core.store,
                journal,
                boot_id=core.boot_id,
                pool=node,
                namespace=settings.namespace,
            ),
            gpu_locks=gpu_locks,
            gates=settings.enabled,
            nvml=core.nvml,
            on_change=core.watchers.maintain,
            status=status,
        )
        self._publisher = Publisher(api, resources, node, lambda: inventory.snapshot, status)
        health = HealthService(lambda: inventory.snapshot, node)
        inventory.subscribe(health.wake)
        self._registration = Registration(
            DraService(self._claims, node),
            health if core.monitors_health else None,
            settings.kubelet_registrar_directory_path,
            data_dir,
            status,
        )
        self._node_status = NodeStatus(api, node, status)
        self._upkeep = Loop("upkeep", self._claims.maintain)
        self._sweeper = Sweeper(
            claims=lambda: [plan.claim for plan in core.store.plans()],
            in_use=core.pod_resources.in_use,
            proc=core.proc,
            is_gone=partial(resources.is_gone, pool=node),
            unprepare_if=self._claims.unprepare_if,
        )
        self._sweep_interval = settings.pace * 30
        self._serving = threading.Lock()
        inventory.subscribe(self._publisher.wake)
        inventory.subscribe(self._upkeep.wake)
        metrics.prepared_devices.source = lambda: Counter(
            (node, DRIVER_NAME, grant.type) for plan in core.store.plans() for grant in plan.grants
        )

    def start(self) -> None:
        self._claims.recover()
        self._publisher.start()
        self._node_status.start()
        self._upkeep.start()
        Loop("sweeper", self._sweep).start()

    def maintain(self) -> None:
        with self._serving:
            self._registration.maintain()
        self._upkeep.wake()

    def watched_paths(self) -> list[str]:
        return self._registration.sockets

    def ping(self) -> None:
        self._registration.ping()

    def stop(self) -> None:
        self._serving.acquire()  # For good, so that the sockets are not made again.
        farewell = spawn("farewell", lambda: self._node_status.stop(Deadline(_FAREWELL_SECONDS)))
        self._registration.stop()
        farewell.join(_FAREWELL_SECONDS)

    def _sweep(self) -> float:
        self._sweeper.sweep()
        return self._sweep_interval
