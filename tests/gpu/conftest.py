"""These tests run only when LOWTIDE_TEST_DEVICE names a device: `cuda`, or `standin` for PyTorch's without a GPU."""

import os

DEVICE = os.environ.get("LOWTIDE_TEST_DEVICE")
collect_ignore_glob = [] if DEVICE else ["test_*.py"]

if DEVICE:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if DEVICE == "standin":
    from gpu import stand_in

    stand_in.install()
