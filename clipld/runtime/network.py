"""Chooses gloo's network interface. Its default, the host name's address, is often unreachable."""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil


def select_gloo_interface(store: Any, master_host: str, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME, unless it is set, to the interface that leads to the master."""
    address = ""
    with suppress(OSError):
        address = str(socket.getaddrinfo(master_host, None, type=socket.SOCK_DGRAM)[0][4][0])
    # On the master itself, its name often resolves to a loopback address. The other nodes know
    # the real one; if no rank does, the job has one node.
    store.set(f"master_address/{rank}", address)
    if not address or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    if ipaddress.ip_address(address).is_loopback:
        others = map(
            bytes.decode, store.multi_get([f"master_address/{r}" for r in range(world_size)])
        )
        address = next(
            (a for a in others if a and not ipaddress.ip_address(a).is_loopback), "127.0.0.1"
        )
    if name := find_interface(address):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def find_interface(address: str) -> str | None:
    """Return the interface of the route to `address`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == probe.getsockname()[0] for entry in entries):
                return name
    return None
