"""torchrun's variables, for tests that start the processes themselves."""

import socket


def rank_variables(size, per_machine=None):
    """One mapping a process. Each is another host to NCCL, which then lets them share a GPU and talk over loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": size}
    shared |= {"LOCAL_WORLD_SIZE": per_machine or size, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    own = ({"RANK": rank, "LOCAL_RANK": rank, "NCCL_HOSTID": f"rank-{rank}"} for rank in range(size))
    return [{name: str(value) for name, value in (shared | one).items()} for one in own]
