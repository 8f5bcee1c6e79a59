import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from bert_engine.runtime.distributed import network
from bert_engine.runtime.distributed.network import Route, interface_for
from tests.ranks import rank_variables

LOOPBACK = Route("127.0.0.1", "127.0.1.1")
TWO_MACHINES = [LOOPBACK, Route("10.0.0.2", "10.0.0.1")]


@pytest.mark.parametrize(
    ("routes", "own_name", "expected"),
    [
        (TWO_MACHINES, LOOPBACK, "eth1"),
        (TWO_MACHINES, None, "eth1"),
        (TWO_MACHINES, Route("10.9.0.1", "10.9.0.1"), None),
        ([LOOPBACK] * 2, LOOPBACK, None),
        ([Route("10.0.0.1", "10.0.0.1")] * 2, LOOPBACK, None),
    ],
)
def test_an_interface_is_chosen_only_where_gloo_would_miss_the_other_machines(monkeypatch, routes, own_name, expected):
    addresses = {"lo": "127.0.0.1", "eth0": "10.9.0.1", "eth1": "10.0.0.1"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(network, "_route_to", lambda host: Route(host, host) if host == "10.0.0.1" else own_name)
    assert interface_for(routes) == expected


@pytest.mark.slow
def test_when_one_process_cannot_connect_all_end_with_the_cause():
    ranks = rank_variables(2)
    ranks[1]["GLOO_SOCKET_IFNAME"] = "absent0"
    command = [sys.executable, "-c", "from bert_engine.runtime.distributed.world import join_world; join_world('cpu')"]
    processes = [subprocess.Popen(command, env=os.environ | own, stderr=subprocess.PIPE, text=True) for own in ranks]
    try:
        for process in processes:
            message = process.communicate(timeout=120)[1].splitlines()[-1]
            assert process.returncode == 1 and "GLOO_SOCKET_IFNAME" in message and "absent0" in message
    finally:
        for process in processes:
            process.kill()
