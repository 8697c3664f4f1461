"""List or remove what is in the user's cache: bundles exported from hub names, and TensorRT engines."""

import argparse
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from foretree.cli.tables import print_table
from foretree.runtime.bundle.files import PARTIAL, work_folder
from foretree.runtime.bundle.manifest import read_manifest
from foretree.runtime.errors import ForetreeError

BUNDLES, ENGINES = "bundles-1", "tensorrt"


def bundle_path(parts: Iterable[object]) -> Path:
    """Where a bundle is kept that was exported with these settings, of which the first is the hub name."""
    return _root() / BUNDLES / "+".join(_as_file_name(str(part)) for part in parts if part)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show each entry and its size")
    remove = actions.add_parser("remove", help="delete entries; they are made again when they are needed")
    remove.add_argument("names", nargs="*", metavar="NAME", help="as listed, or a hub name for all of its bundles")
    remove.add_argument("--all", action="store_true", help="every entry")


def run(args: argparse.Namespace) -> None:
    entries = sorted(path for path in _root().glob(f"{BUNDLES}/*") if path.is_dir() and PARTIAL not in path.name)
    entries += [path for path in [_root() / ENGINES] if path.is_dir()]
    if args.action == "list":
        _list(entries)
    elif bool(args.names) == args.all:
        raise ForetreeError("name what to remove, or else give --all")
    else:
        _remove(entries if args.all else [path for name in args.names for path in _named(name, entries)])


def _root() -> Path:
    return platformdirs.user_cache_path("foretree")


def _as_file_name(text: str) -> str:
    return re.sub(r"[/\\]", "--", text)


def _list(entries: list[Path]) -> None:
    if not entries:
        print(f"Nothing is cached in {_root()}")
        return
    sizes = list(map(_size, entries))
    lines = [[path.name, _contents(path), _megabytes(size)] for path, size in zip(entries, sizes, strict=True)]
    print_table([["name", "holds", "size"], *lines], left=2)
    print(f"{_megabytes(sum(sizes))} in {_root()}")


def _contents(path: Path) -> str:
    if path == _root() / ENGINES:
        return "TensorRT engines"
    try:
        manifest = read_manifest(path)
    except ForetreeError:
        return "a bundle that this release cannot read"
    commit = manifest.revisions.get("target")
    return f"{manifest.target.source}, {manifest.quant}" + (f", commit {commit[:7]}" if commit else "")


def _named(name: str, entries: list[Path]) -> list[Path]:
    found = [path for path in entries if _as_file_name(name) in (path.name, path.name.partition("+")[0])]
    if not found:
        raise ForetreeError(f"nothing in the cache is named {name!r}: see `foretree cache list`")
    return found


def _remove(entries: list[Path]) -> None:
    for path in dict.fromkeys(entries):
        size = _size(path)
        with work_folder(path.parent) as work:  # so that no later run finds half a bundle
            path.rename(work / "old")
        print(f"Removed {path.name} ({_megabytes(size)})")
    if (_root() / BUNDLES).is_dir():
        with work_folder(_root() / BUNDLES):  # which sweeps away what killed exports left
            pass


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):  # another process may be replacing it
            total += path.stat().st_size if path.is_file() else 0
    return total


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
