"""The command `unpad`. Each subcommand is a module of this package that follows `Command`."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from .. import __version__
from . import bench, inspect


class Command(Protocol):
    """A subcommand. It imports an optional dependency only when it runs."""

    SUMMARY: str

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        """Declare its arguments, but for `--json`."""

    def run(self, arguments: argparse.Namespace) -> dict[str, Any]:
        """Do its work, and return the report that `--json` prints."""

    def as_text(self, report: dict[str, Any]) -> str:
        """That report, for a person."""


COMMANDS: dict[str, Command] = {"inspect": inspect, "bench": bench}


def _parser() -> argparse.ArgumentParser:
    # `--json` may come before or after the subcommand, so neither parser gives it a default.
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the report as JSON")
    parser = argparse.ArgumentParser("unpad", description="Tells whether unpad can help a model.", parents=[common])
    parser.add_argument("--version", action="version", version=f"unpad {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY, parents=[common])
        command.add_arguments(own)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status: 1 if it cannot do its work. A wrong command line exits with 2."""
    arguments = _parser().parse_args(argv)
    command = COMMANDS[arguments.command]
    try:
        report = command.run(arguments)
    except (ImportError, MemoryError, OSError, ValueError) as error:
        print(f"unpad {arguments.command}: {error}", file=sys.stderr)
        return 1
    print(json.dumps(report, indent=2) if "json" in arguments else command.as_text(report))
    return 0
