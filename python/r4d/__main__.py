"""`python -m r4d`."""

import argparse
import sys

from . import Error, __version__
from ._tools import demo


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m r4d")
    parser.add_argument("--version", action="version", version=f"r4d {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help=demo.__doc__).set_defaults(run=demo.main)
    try:
        parser.parse_args().run()
    except Error as error:
        sys.exit(f"r4d: {error}")


if __name__ == "__main__":
    main()
