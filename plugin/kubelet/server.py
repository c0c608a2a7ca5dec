"""A gRPC server on a Unix socket that someone else may delete."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from plugin.host.instance import is_served
from plugin.model.errors import Busy, PluginError

MAX_SOCKET_PATH = 105  # grpcio's limit, which is a little under the kernel's.


def handler(service: Any, implementation: object) -> grpc.GenericRpcHandler:
    """Route each method in a service's descriptor to the method of that name, if there is one."""
    methods = {}
    for method in service.methods:
        if not hasattr(implementation, method.name):
            continue
        make = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        methods[method.name] = make(
            getattr(implementation, method.name),
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(service.full_name, methods)


class Stub:
    """A client with a method for each one in a service's descriptor."""

    def __init__(self, channel: grpc.Channel, service: Any) -> None:
        self._channel = channel
        self._service = service

    def __getattr__(self, name: str) -> Any:
        method = self._service.methods_by_name[name]
        make = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        return make(
            f"/{self._service.full_name}/{name}",
            GetMessageClass(method.input_type).SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )


def dial(path: Path | str) -> grpc.Channel:
    # A pool of its own, or it would inherit the back-off of an earlier channel to this path.
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"unix:{path}", options)


class SocketServer:
    """Serves gRPC handlers at one path, and can tell when its socket is gone."""

    def __init__(
        self,
        path: Path,
        handlers: Sequence[grpc.GenericRpcHandler],
        threads: int,
        *,
        contested: bool = True,
    ) -> None:
        """A `contested` path is one at which another plugin may put its own socket."""
        if len(os.fsencode(path)) > MAX_SOCKET_PATH:
            raise PluginError(
                f"the socket path {path} is over {MAX_SOCKET_PATH} bytes; use a shorter folder"
            )
        self.path = path
        # gRPC deletes the path that it was given when it stops, whoever's socket that is by then.
        self._bound_path = path.with_name(f".{path.stem}") if contested else path
        self._handlers = handlers
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=path.stem)
        self._server: grpc.Server | None = None
        self._inode: int | None = None

    @property
    def is_reachable(self) -> bool:
        """Whether the socket that we made is still in its place."""
        with suppress(OSError):
            return self._server is not None and self.path.stat().st_ino == self._inode
        return False

    def ping(self, service: Any, method: str) -> None:
        """Make an empty call, unless the socket is gone: a restart would not mend that."""
        if self.is_reachable:
            with dial(self.path) as channel:
                request = GetMessageClass(service.methods_by_name[method].input_type)()
                getattr(Stub(channel, service), method)(request, timeout=4)

    def start(self) -> None:
        """Listen on a new socket. Calls that are running finish, but their callers must retry.

        Raises Busy, and touches nothing, if another process listens there.
        """
        self.stop(0)
        if is_served(self.path):
            raise Busy(f"another plugin is serving on {self.path}; stop it, and we will take over")
        self._server = server = grpc.server(self._pool, list(self._handlers))
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.unlink(missing_ok=True)
            server.add_insecure_port(f"unix:{self._bound_path}")
            server.start()
            self._inode = self._bound_path.stat().st_ino
            if self._bound_path != self.path:
                os.link(self._bound_path, self.path)
                self._bound_path.unlink()
        except (OSError, RuntimeError) as error:
            self.stop(0)
            raise PluginError(f"cannot listen on {self.path}: {error}; check the mount") from error

    def stop(self, grace: float) -> None:
        """Take no more calls, and wait for those in flight."""
        if self.is_reachable:
            with suppress(OSError):
                self.path.unlink()
        server, self._server, self._inode = self._server, None, None
        if server:
            server.stop(grace).wait()
