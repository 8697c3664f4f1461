"""Give a bundle from an earlier release the text tables that the native runtime needs."""

import argparse

from foretree.cli.inspect import native_support
from foretree.runtime.bundle.bundle import Bundle
from foretree.runtime.checks import path_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help="a bundle's folder, which is changed in place")


def run(args: argparse.Namespace) -> None:
    folder = path_of("bundle", args.bundle)

    from foretree.export.text_tables.archive import add_text_tables

    add_text_tables(folder)
    print(f"Upgraded {folder}. The native runtime {native_support(Bundle(folder))}.")
