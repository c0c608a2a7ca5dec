"""The Go driver's feature gates, and what each means here."""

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
