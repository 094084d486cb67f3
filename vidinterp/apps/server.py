"""The dashboard server: Voila, restricted to our notebooks, with a token on every route."""

import asyncio
import errno
import ipaddress
import json
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import sys
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from jupyter_server.auth.identity import PasswordIdentityProvider
from jupyter_server.base.handlers import JupyterHandler
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import HTTPError, RequestHandler
from tornado.websocket import WebSocketClosedError
from traitlets.config import Config
from voila.app import Voila
from voila.tornado.handler import TornadoVoilaHandler

from vidinterp.apps.kernel import CurrentInterpreterSpecManager
from vidinterp.apps.kernel_pool import KernelPool, NonFlushingKernelClient
from vidinterp.errors import InputError
from vidinterp.finterp.table_runs import create_table_run, is_prefix_table
from vidinterp.utils.files import get_resource_directory, resolve_path
from vidinterp.utils.log import logger
from vidinterp.widgets.inputs import SERVE_VARIABLE, validate_input_paths
from vidinterp.widgets.player import bundle_script, bundle_stylesheets

DASHBOARD_DIRECTORY = get_resource_directory("dashboards")
KERNEL_TIMEOUT_SECONDS = 300  # for the idle kernel of a page that did not report its closing
PREPARATION_TIMEOUT_SECONDS = 30  # The link is printed then, even if the pages are not yet built.

# Voila's other routes list and serve files, or offer a login form.
_ALLOWED_ROUTES = re.compile(r"/api/kernels/|/voila/api/shutdown/")
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' blob: data:; frame-ancestors 'self'"
_FORBIDDEN_HINT = (
    " This address lacks a valid access token. Open the whole link that `vidinterp serve` printed,"
    " or one from a dashboard's Copy link button."
)


def serve_dashboards(sources: list[Path], host: str, port: int, **paths: Path | None) -> None:
    """Validate the `RunInputs` files in `paths`, print the link, and serve until a signal."""
    source_paths = [
        create_table_run(path).path if is_prefix_table(path) else path
        for path in map(resolve_path, sources)
    ]
    options = validate_input_paths(source_paths, **paths)
    sockets = _bind_sockets(host, port)
    runs = [str(path.absolute()) for path in source_paths]
    os.environ[SERVE_VARIABLE] = json.dumps({"runs": runs, **options})
    hostname = socket.gethostname() if host in ("0.0.0.0", "::") else host
    server = DashboardServer(sockets, hostname, is_writable="annotate" in options)
    if not server.is_local:
        access = "see the runs and videos" + ", and edit the labels" * ("annotate" in options)
        logger.warning(f"Anyone with this link can {access}. It is not encrypted.")
    server.start()


class CookieKeepingIdentityProvider(PasswordIdentityProvider):
    def clear_login_cookie(self, handler: RequestHandler) -> None:
        """Do nothing. A page of an earlier server would delete the cookie of a new page."""


class AuthenticatedHandler(JupyterHandler):
    """Rejects a request that lacks the token and its cookie, or that names another host."""

    content_security_policy = _CONTENT_SECURITY_POLICY

    async def prepare(self, **options: Any) -> None:  # type: ignore[override]
        await super().prepare(**options)
        # Jupyter exempts its static file handlers from authentication, so check again.
        if self.current_user is None:
            raise HTTPError(403)

    def get_login_url(self) -> str:
        raise HTTPError(403)

    def write_error(self, status_code: int, **_: Any) -> None:
        hint = _FORBIDDEN_HINT if status_code == 403 else ""
        self.set_header("Content-Type", "text/plain")
        self.finish(f"{HTTPStatus(status_code).phrase}.{hint}\n")


class FallbackHandler(AuthenticatedHandler):
    """Redirects / to the landing page, and returns 404 for any other path."""

    def get(self) -> None:
        if self.request.path != "/":
            raise HTTPError(404)
        self.redirect(f"/voila/render/home.ipynb?{self.request.query}".rstrip("?"))


class DashboardHandler(AuthenticatedHandler, TornadoVoilaHandler):
    async def get(self, path: str | None = None) -> None:
        # Voila passes the query to the kernel's environment, so remove the token.
        query = urlencode([pair for pair in parse_qsl(self.request.query) if pair[0] != "token"])
        self.request.query, self.request.uri = query, f"{self.request.path}?{query}"
        # Reading this sets the cookie that a closing page needs to stop its kernel.
        _ = self.xsrf_token
        await TornadoVoilaHandler.get(self, path)


class DashboardServer(Voila):
    """Serves on `sockets`, which are already bound, from `start()` until a termination signal."""

    def __init__(self, sockets: list[socket.socket], hostname: str, is_writable: bool) -> None:
        token = secrets.token_urlsafe(24)
        super().__init__(config=_create_config({"token": token, "isWritable": is_writable}))
        self.sockets, self.token = sockets, token
        self.hostname = f"[{hostname}]" if ":" in hostname else hostname
        self.port = sockets[0].getsockname()[1]
        self.is_local = all(ipaddress.ip_address(s.getsockname()[0]).is_loopback for s in sockets)
        self.initialize([])
        # Tornado's warnings quote whole URLs, tokens included.
        logging.getLogger("tornado").setLevel(logging.ERROR)
        for name in ("asyncio", "tornado.application", "tornado.general"):
            logging.getLogger(name).addFilter(_should_log_record)
        self.template_paths.insert(0, str(Path(__file__).with_name("template")))

    def init_settings(self) -> dict[str, Any]:
        # Kernels import what this process imports, and run none of the user's IPython startup.
        os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
        os.environ["IPYTHONDIR"] = self.connection_dir
        return super().init_settings() | {
            # On loopback, a foreign Host header means that some web page is probing this port.
            "allow_remote_access": not self.is_local,
            "allow_unauthenticated_access": False,
        }

    def init_handlers(self) -> list[tuple]:
        handlers = [
            (route, type(handler.__name__, (AuthenticatedHandler, handler), {}), *options)
            for route, handler, *options in super().init_handlers()
            if _ALLOWED_ROUTES.match(route)
        ]
        notebooks = "|".join(re.escape(file.name) for file in DASHBOARD_DIRECTORY.glob("*.ipynb"))
        options = {
            "template_paths": self.template_paths,
            "config": self.config,
            "voila_configuration": self.voila_configuration,
        }
        dashboards = (f"/voila/render/({notebooks})", DashboardHandler, options)
        return [*handlers, dashboards, (".*", FallbackHandler)]

    def listen(self) -> None:
        asyncio.run(self._serve())

    async def _serve(self) -> None:
        loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
        for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):
            number = signal.Signals[name]
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop_event.set))
        server = HTTPServer(self.app)
        server.add_sockets(self.sockets)
        await self.kernel_manager.fill_pool()
        announcement = asyncio.create_task(self._print_link())
        await stop_event.wait()
        announcement.cancel()
        server.stop()
        await self.kernel_manager.close_pool()
        shutil.rmtree(self.connection_dir)

    async def _print_link(self) -> None:
        logger.info("Preparing the pages.")
        await self.kernel_manager.wait_until_prepared(PREPARATION_TIMEOUT_SECONDS)
        logger.info("Open this link in a browser. Ctrl-C stops the server.")
        print(f"http://{self.hostname}:{self.port}/?token={self.token}", flush=True)


def _bind_sockets(host: str, port: int) -> list[socket.socket]:
    if not host.strip():  # An unset shell variable must not open the server to the network.
        raise InputError("--host is empty. Omit it, or pass 0.0.0.0 to share the pages.")
    try:
        return bind_sockets(port, host)
    except (OSError, UnicodeError) as error:
        message = f"Cannot listen on {host!r} ({error}). Pass a local address as --host."
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            message = f"Port {port} is in use or reserved. Pass another --port, or 0 for any."
        raise InputError(message) from None


def _should_log_record(record: logging.LogRecord) -> bool:
    """Return False for a write to a closed WebSocket, which Jupyter does not catch."""
    return not (record.exc_info and isinstance(record.exc_info[1], WebSocketClosedError))


def _insert_query_cell(handler: JupyterHandler, notebook: NotebookNode, cwd: str) -> None:
    """Pass the query to a spare kernel, whose environment predates the request."""
    code = f"import os; os.environ['QUERY_STRING'] = {handler.request.query!r}"
    notebook.cells.insert(0, new_code_cell(code))


def _create_config(session: dict[str, object]) -> Config:
    """Configure Voila. The template passes `session` to js/served.js."""
    config = Config()
    config.Voila.root_dir = str(DASHBOARD_DIRECTORY)
    config.Voila.log_level = logging.ERROR
    config.Voila.identity_provider_class = CookieKeepingIdentityProvider
    # Voila would otherwise run a voila.py found in the working directory.
    config.Voila.config_file_paths = []
    config.VoilaConfiguration.kernel_spec_manager_class = CurrentInterpreterSpecManager
    config.VoilaConfiguration.multi_kernel_manager_class = KernelPool
    config.VoilaConfiguration.prelaunch_hook = _insert_query_cell
    assets = {"script": bundle_script("served.js"), "stylesheet": bundle_stylesheets()}
    config.VoilaConfiguration.resources = assets | {"session": session}
    config.VoilaExecutor.startup_timeout = KERNEL_TIMEOUT_SECONDS  # It may be preparing a page.
    config.VoilaExecutor.iopub_timeout = KERNEL_TIMEOUT_SECONDS  # A late output holds the page.
    config.VoilaConfiguration.allow_template_override = "NO"
    config.VoilaConfiguration.allow_theme_override = "NO"
    config.KernelManager.client_factory = NonFlushingKernelClient
    config.MappingKernelManager.cull_idle_timeout = KERNEL_TIMEOUT_SECONDS
    config.MappingKernelManager.cull_interval = max(1, KERNEL_TIMEOUT_SECONDS // 10)
    if os.name == "posix":
        # Other users of a machine can listen to a kernel's TCP ports, but not to sockets in a
        # private directory. A socket's path must be short, which $TMPDIR often is not.
        config.KernelManager.transport = "ipc"
        config.Voila.connection_dir_root = "/tmp"
    return config
