"""Serve a model over OpenAI's HTTP interface."""

import argparse
import dataclasses
import ipaddress
import math
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

from foretree.cli.loading import add_model_arguments, load_model
from foretree.runtime.checks import real_number, whole_number
from foretree.runtime.errors import ForetreeError
from foretree.runtime.model import internals_of

GRACE_SECONDS = 5
MAX_BODY, MAX_PICTURE_BODY = 4 << 20, 32 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")
    parser.add_argument("--name", help="the model's name in requests (default: the bundle's folder)")
    parser.add_argument("--any-model", action="store_true", help="answer to every name, such as a client's default")
    parser.add_argument("--api-key", metavar="KEY", help="require it as a bearer token (default: $FORETREE_API_KEY)")
    parser.add_argument(
        "--allow-origin", action="append", metavar="URL", help="let pages from there use the server; may be repeated"
    )
    parser.add_argument("--max-sequences", type=int, default=4, metavar="N", help="that share a pass (default: 4)")
    parser.add_argument("--max-queue", type=int, default=64, metavar="N", help="sequences that may wait (default: 64)")
    parser.add_argument(
        "--max-body", type=int, metavar="BYTES", help="of a request (default: 4 MiB, or 32 with pictures)"
    )
    parser.add_argument("--max-upload", type=int, default=25 << 20, metavar="BYTES", help="of sound (default: 25 MiB)")
    parser.add_argument("--max-seconds", type=float, default=4 * 3600, metavar="X", help="of sound (default: 4 hours)")
    parser.add_argument(
        "--inline-reasoning", action="store_true", help="leave a chat's thought in its content, tags included"
    )
    parser.add_argument("--no-request-log", action="store_true", help="do not print a line for each request")


def run(args: argparse.Namespace) -> None:
    try:
        import uvicorn

        from foretree.server.app import ServerOptions, create_app
        from foretree.server.log import logging_to_stderr
    except ModuleNotFoundError as error:
        raise ForetreeError(
            f"serving needs {error.name}: install foretree with its serve extra, as in `pip install '.[serve]'`"
        ) from error

    key = os.environ.get("FORETREE_API_KEY") if args.api_key is None else args.api_key
    if key == "":
        raise ForetreeError("the API key is empty")
    options = ServerOptions(
        name=args.name or Path(args.bundle).resolve().name,
        api_key=key,
        capacity=args.max_sequences + whole_number("--max-queue", args.max_queue, 0, 4096),
        origins=list(map(_origin, args.allow_origin or [])),
        max_body=MAX_BODY if args.max_body is None else whole_number("--max-body", args.max_body, 1),
        max_upload=whole_number("--max-upload", args.max_upload, 1),
        max_seconds=real_number("--max-seconds", args.max_seconds, 0, math.inf, open_below=True),
        any_model=args.any_model,
        inline_reasoning=args.inline_reasoning,
    )
    with (
        _listen(args.host, whole_number("--port", args.port, 0, 65535)) as listener,
        load_model(args, args.max_sequences) as model,
    ):
        internals_of(model).warm_up()
        if args.max_body is None and internals_of(model).manifest.pictures:
            options = dataclasses.replace(options, max_body=MAX_PICTURE_BODY)
        host, port = listener.getsockname()[:2]
        options = dataclasses.replace(options, on_loopback=ipaddress.ip_address(host).is_loopback)
        config = uvicorn.Config(
            create_app(model, options), log_config=None, log_level="warning", timeout_graceful_shutdown=GRACE_SECONDS
        )
        print(f"Serving {options.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr)
        # uvicorn raises the signal again once it has shut down.
        with logging_to_stderr(requests=not args.no_request_log), suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|null|\w[\w+.-]*://[^/\s]+/?", text):
        raise ForetreeError(f"--allow-origin must be like https://example.org or http://localhost:3000, not {text!r}")
    # A browser leaves out its scheme's usual port.
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.removesuffix("/").lower())


def _listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port is reported at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise ForetreeError(f"cannot listen on {host}:{port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
