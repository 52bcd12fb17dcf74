"""`relax serve`."""

import os
import signal
import socket
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack
from ipaddress import ip_address

from relax_core import UserError
from relax_core.interfaces.command import Command
from relax_genrm import TOKEN_VARIABLE

# How long open requests may take after a signal.
DRAIN_SECONDS = 10


class Serve(Command):
    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("settings", nargs="*", help="a YAML file, then overrides such as judges.quality.model=PATH")
        add("--host", default="127.0.0.1", help=f"any other than loopback needs a token in {TOKEN_VARIABLE}")
        add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
        add("--max-requests", type=_positive, default=256, help="open at once, for each judge (default: %(default)s)")
        add("--max-body-bytes", type=_positive, default=2**20, help="of a request (default: %(default)s)")

    def run(self, arguments: Namespace) -> None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        # Bound first, so that a port that is taken costs no model load.
        with _bound(arguments.host, arguments.port, has_token=bool(token)) as listener, ExitStack() as stack:
            from aiohttp import web

            from relax_core.config_parser import load_config
            from relax_core.job import Job
            from relax_genrm.instances import build_judge, read_judges
            from relax_genrm.service import Service

            words = arguments.settings
            path = words.pop(0) if words and ("=" not in words[0] or os.path.isfile(words[0])) else None
            # There is no policy, and requests are batched as they come.
            job = Job(load_config(path, [*words, "model.path=''", "run.deterministic=false"]))
            judges = {name: build_judge(job, name, settings) for name, settings in read_judges(job).items()}
            # Embedded judges take this process's GPU, as a rank would.
            job.config.run.ranks = int(any(judge.model.is_embedded for judge in judges.values()))
            for judge in judges.values():
                judge.will_generate()
            for line in job.launcher.plan(job):
                print(line)
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            for judge in judges.values():
                stack.enter_context(judge.started())
            service = Service(judges, token, arguments.max_requests, arguments.max_body_bytes)
            host, port = listener.getsockname()[:2]
            ready = f"Serving {', '.join(judges)} at http://{f'[{host}]' if ':' in host else host}:{port}"
            web.run_app(
                service.application, sock=listener, backlog=socket.SOMAXCONN, shutdown_timeout=DRAIN_SECONDS / 2,
                access_log=None, print=lambda _: print(ready, flush=True),
            )  # fmt: skip


def _bound(host: str, port: int, *, has_token: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
        if not (has_token or ip_address(address[0]).is_loopback):
            raise UserError(f"--host {host} can be reached from other machines. Put a token in {TOKEN_VARIABLE}.")
        return socket.create_server((address[0], port), family=family)
    except (OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}") from error


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)
