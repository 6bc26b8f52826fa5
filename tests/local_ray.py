"""A Ray instance that stays on loopback. As a script, it prints its address and waits for EOF."""

import sys
from unittest import mock


def start(cpus=2):
    import ray

    # Ray's dashboard process asks cloud metadata services where it runs, even with the dashboard
    # and usage statistics turned off. Nothing here needs that process.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        return ray.init(num_cpus=cpus, include_dashboard=False, object_store_memory=100 << 20)


if __name__ == "__main__":
    print(start()["gcs_address"], flush=True)
    sys.stdin.read()
