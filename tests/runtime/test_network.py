import os

import pytest
import torch.distributed as dist

from clipld.runtime import network


@pytest.fixture
def environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.mark.parametrize(
    ("own", "other", "expected"),
    [
        ("127.0.1.1", "127.0.1.1", "127.0.0.1"),
        ("127.0.1.1", "192.0.2.7", "192.0.2.7"),
        ("192.0.2.7", "127.0.1.1", "192.0.2.7"),
    ],
    ids=["one node", "master", "other node"],
)
def test_interface_leads_to_address_that_other_nodes_use(
    monkeypatch, environment, own, other, expected
):
    monkeypatch.setattr(network, "find_interface", lambda address: f"route to {address}")
    (store := dist.HashStore()).set("master_address/1", other)
    network.select_gloo_interface(store, own, 0, 2)
    assert environment["GLOO_SOCKET_IFNAME"] == f"route to {expected}"


def test_explicit_interface_is_kept(environment):
    environment["GLOO_SOCKET_IFNAME"] = "ib0"
    network.select_gloo_interface(store := dist.HashStore(), "127.0.0.1", 0, 1)
    assert (environment["GLOO_SOCKET_IFNAME"], store.get("master_address/0")) == (
        "ib0",
        b"127.0.0.1",
    )


def test_loopback_interface_is_found():
    assert network.find_interface("127.0.0.1") in ("lo", "lo0")
