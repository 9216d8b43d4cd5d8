"""`python -m lowtide.torch build` compiles the runtime ahead of its first use."""

import argparse
import sys

from lowtide.torch._build import runtime_library


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lowtide.torch")
    parser.add_argument("command", choices=["build"], help="compile the runtime for the installed torch")
    parser.parse_args()
    try:
        print(runtime_library())
    except (RuntimeError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
