"""A Ray instance that stays on loopback, in a process of its own."""

import contextlib
import subprocess
import sys
from unittest import mock


@contextlib.contextmanager
def running(cpus=2):
    """Its address. It stops when its standard input is closed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, str(cpus)], **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address


if __name__ == "__main__":
    import ray

    # Ray's dashboard process asks cloud metadata services where it runs, even with the dashboard
    # and usage statistics turned off. Nothing here needs that process.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        started = ray.init(
            num_cpus=int(sys.argv[1]), include_dashboard=False, object_store_memory=100 << 20
        )
    print(started["gcs_address"], flush=True)
    sys.stdin.read()
