"""The `lowtide-esm` command: builds the C++ program on first use, and becomes it."""

import os
import runpy
import signal
import sys
from pathlib import Path


def main() -> None:
    # Importing lowtide.torch would import torch, which takes seconds and more memory than a small model does.
    builder = runpy.run_path(str(Path(__file__).parent / "torch/_build.py"))
    try:
        builder["runtime_library"]()
        program = builder["build"]("lowtide-esm", "lowtide-esm", "lowtide-esm")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
        os.execv(program, ["lowtide-esm", *sys.argv[1:]])
    except (RuntimeError, OSError) as error:
        sys.exit(f"lowtide-esm: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
