import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("eviction", ["forced", pytest.param("real", marks=pytest.mark.slow)])
def test_ddp_and_fsdp_on_two_ranks(eviction):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}", str(Path(__file__).with_name("ranks.py"))]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launch, eviction], env=environment, check=True, timeout=900)
