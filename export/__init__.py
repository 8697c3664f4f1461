"""Reads a checkpoint, traces, quantizes and lowers it, and writes a bundle. Needs the extra `export`."""

from foretree.runtime.errors import ForetreeError

try:
    from foretree.export.exporter import export
except ModuleNotFoundError as error:
    raise ForetreeError(
        f"exporting needs {error.name}: install foretree with its export extra, as in `pip install '.[export]'`"
    ) from error

__all__ = ["export"]
