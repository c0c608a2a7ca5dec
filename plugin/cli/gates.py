"""The Go driver's feature gates, and what each means here."""

from plugin.cli.parsing import boolean

ON_BY_DEFAULT = (
    "DeviceMetadata",
    "MPSSupport",
    "NVMLDeviceHealthCheck",
    "PassthroughSupport",
    "TimeSlicingSettings",
)
"""`false` turns them off."""

OPT_IN = ("ConsumableShares", "DynamicMIG")
"""These change what is on offer."""

UNSUPPORTED = ("DRAListTypeAttributes", "FabricManagerPartitioning")
"""`true` asks for something that we lack, and is refused."""

INERT = (
    "AllAlpha",
    "AllBeta",
    "ComputeDomainCliques",
    "ContextualLogging",
    "CrashOnNVLinkFabricErrors",
    "HostManagedIMEXDaemon",
    "IMEXDaemonsWithDNSNames",
    "LoggingAlphaOptions",
    "LoggingBetaOptions",
)
"""These belong to other programs, but arrive in the same variable."""


def parse_gates(text: str) -> dict[str, bool]:
    gates = {}
    for item in filter(None, map(str.strip, text.split(","))):  # Charts leave a trailing comma.
        name, _, value = map(str.strip, item.partition("="))
        if name not in (*ON_BY_DEFAULT, *OPT_IN, *UNSUPPORTED, *INERT):
            raise ValueError(f"unknown feature gate {name!r}; see docs/reference.md")
        try:
            gates[name] = boolean(value)
        except ValueError:
            raise ValueError(f"write {name}=true or {name}=false") from None
        if gates[name] and name in UNSUPPORTED:
            raise ValueError(f"{name} is not supported; remove it or set it to false")
    return gates
