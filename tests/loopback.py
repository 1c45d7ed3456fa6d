"""Run a command so that any Ray it starts can reach this machine's loopback and nothing else.

    python -m tests.loopback COMMAND...

Left alone, Ray probes a public DNS server, asks cloud metadata services and reports usage. The
settings that stop this are Ray's internals, so a network namespace backs them up where the system
grants one. AWS clients ask the metadata service too, unless they have keys and a region.
"""

import os
import shutil
import signal
import site
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODE = "FASTEMB_LOOPBACK"  # "namespace" or "settings" in an isolated process

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def is_isolated():
    return MODE in os.environ


def isolated(command):
    """Return the command line that runs `command` in isolation."""
    return [sys.executable, __file__, *map(str, command)]


def _unshare():
    """Return the prefix that gives a command its own network, or nothing if none does."""
    if shutil.which("unshare"):
        for prefix in ["unshare", "--net"], ["unshare", "--map-root-user", "--net"]:
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


def _bring_up_loopback():
    import fcntl  # not on every system

    with socket.socket() as any_socket:
        request = struct.pack("16sH22x", b"lo", _IFF_UP)
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, request)


def _environment(home, closed_port):
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("RAY_ADDRESS", "AWS_", "FSSPEC_"))
        and not name.lower().endswith("_proxy")
    }
    return kept | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{closed_port}/",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed_port}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), kept.get("PYTHONPATH")])),
    }


def main(command):
    if command[0] == "--in-namespace":
        _bring_up_loopback()
        mode, command = "namespace", command[1:]
    elif prefix := _unshare():
        os.execvp(prefix[0], [*prefix, *isolated(["--in-namespace", *command])])
    else:
        mode = "settings"
    signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl-C too, and stops Ray
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, socket.socket() as stub:
        stub.bind(("127.0.0.1", 0))  # ours, and it refuses every connection
        environment = _environment(Path(home), stub.getsockname()[1]) | {MODE: mode}
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
