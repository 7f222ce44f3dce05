"""The `flyweight` command, which is written in C++."""

import os
import sys

from flyweight import _core


def main() -> int:
    return _core.run_command([os.fsencode(argument) for argument in sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
