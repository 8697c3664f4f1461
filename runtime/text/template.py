"""A checkpoint's chat template, rendered in a sandbox with the settings and helpers of transformers."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
import numpy as np
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from foretree.runtime.errors import ForetreeError

MAX_NESTING = 64


class _GenerationTag(Extension):
    """Training code marks the assistant's turns with this tag; it does not change the text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Python looks up names such as __html__ on it, behind the sandbox's back."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"it is unsafe to set {name!r} on a namespace")
        super().__setitem__(name, value)


class _Dict:
    """In place of the class, through which a template could call `dict.update` on anything."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def plain_data(value: Any, depth: int = 0) -> Any:
    """A copy in JSON's types. A template is a stranger's program, and could call any method of a richer object."""
    if depth > MAX_NESTING:
        raise ForetreeError(f"a chat message or a tool is nested more than {MAX_NESTING} deep")
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_plain_key(key): plain_data(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, depth + 1) for item in value]
    if isinstance(value, np.generic):
        return plain_data(value.item(), depth + 1)
    if isinstance(value, str):  # such as an enum's member
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain_data({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
    if hasattr(type(value), "model_dump"):
        return plain_data(value.model_dump(), depth)
    return str(value)


def _plain_key(key: object) -> object:
    return str(plain) if isinstance(plain := plain_data(key), list | dict) else plain


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _sandbox() -> ImmutableSandboxedEnvironment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    sandbox.globals |= {"dict": _Dict(), "namespace": _Namespace}
    return sandbox


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> Callable[..., str]:
    return _sandbox().from_string(source).render


def parse_template(source: str) -> nodes.Template:
    try:
        return _sandbox().parse(source)
    except (jinja2.TemplateError, RecursionError) as error:
        raise ForetreeError(f"a chat template that cannot be read ({error})") from error


def render_chat(source: str, variables: Mapping[str, object]) -> str:
    """The variables must be `plain_data`."""
    try:
        return _compile(source)({"add_generation_prompt": True, "tools": None, "documents": None, **variables})
    except Exception as error:  # a template is a program, and can raise anything
        raise ForetreeError(f"the chat template failed: {error}") from error
