"""Helps gloo to connect several machines, and ends every process if one of them cannot connect."""

import ipaddress
import json
import os
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import psutil

T = TypeVar("T")

_INTERFACE = "GLOO_SOCKET_IFNAME"
_FAILURE = "failure"


class Route(NamedTuple):
    """The addresses at the two ends of a process's way to MASTER_ADDR."""

    own: str
    master: str


def choose_interface(store: Any, rank: int, size: int) -> None:
    """Points gloo at the interface that leads to the other machines, where it would listen on loopback.

    gloo takes the address of the host's name, which Debian and Ubuntu set to 127.0.1.1.
    """
    store.set(f"route/{rank}", json.dumps(_route_to(os.environ.get("MASTER_ADDR", ""))))
    found = (json.loads(route) for route in store.multi_get([f"route/{other}" for other in range(size)]))
    if _INTERFACE not in os.environ and (name := interface_for([Route(*route) for route in found if route])):
        os.environ[_INTERFACE] = name


def interface_for(routes: Sequence[Route]) -> str | None:
    """Returns None on one machine, and where gloo's own choice serves."""
    by_name = _route_to(socket.gethostname())
    if len({route.own for route in routes}) < 2 or (by_name and not _is_loopback(by_name.master)):
        return None
    # The first machine may know itself by a loopback address alone, so it takes the one by which the others know it.
    master = next((route.master for route in routes if not _is_loopback(route.master)), None)
    route = _route_to(master) if master else None
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if route and any(one.address == route.own for one in found)), None)


def connect_or_fail_together(store: Any, rank: int, connect: Callable[[], T]) -> T:
    """Runs `connect` in a thread, since gloo would wait for a process that has given up, and cannot be interrupted.

    `store` must be a connection of its own, which `connect` does not block.
    """
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(connect())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while not wait([outcome], timeout=0.2).done:
        if store.check([_FAILURE]):
            raise RuntimeError(store.get(_FAILURE).decode())
    if error := outcome.exception():
        with suppress(RuntimeError):  # The store's process may be gone, which the others find out likewise.
            store.set(_FAILURE, f"process {rank}: {error}")
    return outcome.result()


def _route_to(host: str) -> Route | None:
    """Asks the kernel, which sends nothing for this."""
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return Route(probe.getsockname()[0], str(address[0]))
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
