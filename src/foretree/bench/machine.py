"""What a figure was measured on."""

from typing import Any

from foretree.runtime.model import Model
from foretree.runtime.system import cpu_name
from foretree.version import __version__


def machine_facts(model: Model) -> dict[str, Any]:
    return {
        "version": __version__,
        "cpu": cpu_name(),
        "backend": model.backend,
        "instruction_set": model.info.instruction_set,
        "threads": model.info.threads,
    }


def describe_machine(facts: dict[str, Any]) -> str:
    kernels = f" with the {facts['instruction_set']} kernels" if facts["instruction_set"] else ""
    threads = f"{facts['threads']} thread{'s' * (facts['threads'] > 1)}"
    return f"Foretree {facts['version']} on {facts['cpu']}: back end {facts['backend']}{kernels}, {threads}"
