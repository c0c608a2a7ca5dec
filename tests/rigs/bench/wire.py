"""The kubelet's messages, built here so that the benchmark shares no code with a plugin."""

import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from tests.rigs.bench.common import TIMEOUT_S

# Fields are numbered from 1 in the order given; "*" marks a repeated field.
# A protobuf map is a repeated key/value message on the wire, and the prepare
# and unprepare requests have the same layout.
MESSAGES = {
    "Empty": {},
    "PluginInfo": {"type": "str", "name": "str", "endpoint": "str", "versions": "*str"},
    "RegistrationStatus": {"registered": "bool", "error": "str"},
    "ClaimRef": {"namespace": "str", "uid": "str", "name": "str"},
    "ClaimsRequest": {"claims": "*ClaimRef"},
    "Device": {
        "requests": "*str",
        "pool": "str",
        "name": "str",
        "cdi_ids": "*str",
        "share_id": "str",
    },
    "PrepareResult": {"devices": "*Device", "error": "str"},
    "PrepareEntry": {"uid": "str", "result": "PrepareResult"},
    "PrepareResponse": {"claims": "*PrepareEntry"},
    "UnprepareResult": {"error": "str"},
    "UnprepareEntry": {"uid": "str", "result": "UnprepareResult"},
    "UnprepareResponse": {"claims": "*UnprepareEntry"},
}
REGISTRATION_SERVICE = "/pluginregistration.Registration"
DRA_SERVICES = {  # Advertised version -> service, best first.
    "v1.DRAPlugin": "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
    "v1beta1.DRAPlugin": "/k8s.io.kubelet.pkg.apis.dra.v1beta1.DRAPlugin",
}


def build_message_classes() -> dict[str, Any]:
    proto = descriptor_pb2.FieldDescriptorProto
    scalars = {"str": proto.TYPE_STRING, "bool": proto.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="bench", package="bench", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), start=1):
            base = kind.removeprefix("*")
            message.field.add(
                name=field_name,
                number=number,
                label=proto.LABEL_OPTIONAL if base == kind else proto.LABEL_REPEATED,
                type=scalars.get(base, proto.TYPE_MESSAGE),
                type_name=None if base in scalars else f".bench.{base}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"bench.{name}"))
        for name in MESSAGES
    }


PB = build_message_classes()


def open_channel(path: str | Path) -> grpc.Channel:
    # A private subchannel pool keeps reconnect back-off out of restart timings.
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"unix:{path}", options)


def bind_rpc(channel: grpc.Channel, method: str, response: str) -> Callable[[Any], Any]:
    call: Any = channel.unary_unary(
        method, lambda message: message.SerializeToString(), PB[response].FromString
    )
    return partial(call, timeout=TIMEOUT_S)


def accepts_connections(path: str | Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
