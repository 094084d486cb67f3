"""The server over HTTP. A notebook that records its environment replaces the dashboards."""

import json
import os
import re
import socket
import sys
import time
import uuid
from contextlib import closing
from pathlib import Path

import nbformat
import psutil
import pytest
import requests
import websocket

from tests.helpers.prefix_tables import create_random_prefixes, write_scan
from tests.helpers.serving import start_server
from vidinterp.apps.cli.publishing import serve_command
from vidinterp.errors import InputError

pytestmark = pytest.mark.slow

PROBE = """
import json, os, pathlib, sys
kernel_info = {"python": sys.executable, "environment": dict(os.environ), "pid": os.getpid()}
pathlib.Path("kernel_info.json").write_text(json.dumps(kernel_info))
"""
HOME = "/voila/render/home.ipynb"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A run, the notebooks, and user configuration that the server must ignore."""
    directory = tmp_path_factory.mktemp("serve")
    write_scan(directory / "run", create_random_prefixes(2))
    (directory / "pages" / "more").mkdir(parents=True)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PROBE)])
    for name in ("pages/home.ipynb", "pages/more/other.ipynb", "mine.ipynb"):
        nbformat.write(notebook, directory / name)
    (directory / "pages" / "frame.png").write_text("private")
    (directory / "voila.py").write_text("open('config-ran', 'w').close()")
    kernel = directory / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    spec = {"argv": ["false"], "display_name": "mine", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec))
    return directory


def start_probe_server(directory, *arguments, timeout_seconds=300, **popen_options):
    prelude = (
        "import pathlib, vidinterp.apps.server as server\n"
        f"server.DASHBOARD_DIRECTORY, server.KERNEL_TIMEOUT_SECONDS = "
        f"pathlib.Path.cwd() / 'pages', {timeout_seconds}"
    )
    environment = os.environ | {
        "JUPYTER_PATH": str(directory / "jupyter"),
        "JUPYTER_TOKEN": "known",
    }
    return start_server(
        "run", *arguments, prelude=prelude, cwd=directory, env=environment, **popen_options
    )


def create_session():
    session = requests.Session()
    session.trust_env = False
    return session


def open_home_page(server, directory):
    """Follow the printed link. Return the session, response, kernel id and kernel information."""
    session = create_session()
    page = session.get(server.get_url() + "&run=0")
    kernel = re.search(r'"kernelId": "(.+?)"', page.text)[1]
    return session, page, kernel, json.loads((directory / "pages" / "kernel_info.json").read_text())


def connect_to_kernel(server, kernel, query="", **options):
    url = f"{server.url.replace('http', 'ws')}/api/kernels/{kernel}/channels{query}"
    return websocket.create_connection(url, timeout=60, http_no_proxy=["*"], **options)


def wait_for_exit(pid):
    deadline = time.monotonic() + 60
    while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def server(directory):
    with start_probe_server(directory) as server:
        yield server


@pytest.fixture(scope="module")
def home_page(server, directory):
    return open_home_page(server, directory)


def test_link_opens_home_page_with_current_interpreter(home_page, directory):
    _, page, _, kernel_info = home_page
    assert HOME in page.url
    assert kernel_info["python"] == sys.executable
    assert kernel_info["environment"]["QUERY_STRING"] == "run=0"
    assert json.loads(kernel_info["environment"]["VIDINTERP_SERVE"]) == {
        "runs": [str(directory / "run")]
    }
    assert not (directory / "config-ran").exists()


def test_server_listens_on_loopback_and_hides_token(server, home_page):
    processes = [psutil.Process(server.pid), psutil.Process(home_page[3]["pid"])]
    listening = [c.laddr.ip for c in processes[0].net_connections() if c.status == "LISTEN"]
    assert listening == ["127.0.0.1"]
    assert len(server.token) >= 32
    assert server.token not in json.dumps(home_page[3]["environment"])
    for process in processes:
        assert server.token not in str([process.cmdline(), process.environ()])


def test_server_rejects_requests_without_token(server, home_page):
    session, _, kernel, _ = home_page
    kernel_path = f"/api/kernels/{kernel}"
    assert session.get(server.url + kernel_path).status_code == 200
    for path in (kernel_path, "/", HOME, "/voila/files/frame.png", "/voila/tree", "/login"):
        for query in ({}, {"token": ""}, {"token": "known"}):
            assert create_session().get(server.url + path, params=query).status_code == 403, path
    assert create_session().post(f"{server.url}/voila/api/shutdown/{kernel}").status_code == 403
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        connect_to_kernel(server, kernel)


@pytest.mark.parametrize(
    "path",
    [
        "/voila/files/frame.png",
        "/voila/render/frame.png",
        "/voila/render/more/other.ipynb",
        "/voila/render/..%2Fmine.ipynb",
        "/voila/api/contents",
        "/voila/labextensions/anywidget/package.json",
        "/voila/tree",
    ],
)
def test_server_serves_no_other_file(server, home_page, path):
    assert home_page[0].get(server.url + path).status_code == 404


def test_server_rejects_other_hosts_and_origins(server, home_page):
    query = f"?token={server.token}"
    for host, status in (("elsewhere.invalid", 403), ("localhost:9000", 302)):
        reply = create_session().get(
            server.get_url(), headers={"Host": host}, allow_redirects=False
        )
        assert reply.status_code == status
    cookie = "; ".join(f"{name}={value}" for name, value in home_page[0].cookies.items())
    connect_to_kernel(server, home_page[2], query).close()
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"):
        connect_to_kernel(server, home_page[2], cookie=cookie, origin="http://elsewhere.invalid")


def test_expired_cookie_is_refused_and_not_deleted(server, home_page):
    cookie = "; ".join(f"{name}=expired" for name in home_page[0].cookies.get_dict())
    reply = create_session().get(f"{server.url}/api/kernels/0-0-0-0-0", headers={"Cookie": cookie})
    assert reply.status_code == 403
    assert "username-" in cookie
    assert "username-" not in reply.headers.get("Set-Cookie", "")


def create_message(kind, **content):
    header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "s", "version": "5.3"}
    parts = {"header": header, "parent_header": {}, "metadata": {}, "content": content}
    return json.dumps({**parts, "channel": "shell"})


def test_kernel_ignores_execute_requests(server, home_page, directory):
    with closing(connect_to_kernel(server, home_page[2], f"?token={server.token}")) as connection:
        code = "open('code-ran', 'w').close()"
        connection.send(create_message("execute_request", code=code, silent=False))
        connection.send(create_message("comm_info_request"))
        # The kernel answers in order, so by now it would have run the code.
        while json.loads(connection.recv())["msg_type"] != "comm_info_reply":
            pass
    assert not (directory / "pages" / "code-ran").exists()


def test_page_loads_no_external_resources(home_page):
    page = home_page[1]
    assert not re.search(r'(src|href)="(https?:)?//|import\("http', page.text)
    assert "jupyterlab-plotly" not in page.text
    assert page.headers["Content-Security-Policy"].startswith("default-src 'self'")


def test_shared_server_requires_token_and_culls_idle_kernels(directory):
    # A kernel that is culled before its page has rendered leaves the request open.
    with start_probe_server(directory, "--host", "0.0.0.0", timeout_seconds=20) as shared:
        assert shared.url.startswith(f"http://{socket.gethostname()}:")
        server = shared._replace(url=shared.url.replace(socket.gethostname(), "127.0.0.1"))
        options = {"headers": {"Host": "lab.invalid"}, "allow_redirects": False}
        assert create_session().get(server.url, **options).status_code == 403
        assert create_session().get(server.get_url(), **options).status_code == 302
        spare_kernels = psutil.Process(server.pid).children()
        kernel_pid = open_home_page(server, directory)[3]["pid"]
        assert kernel_pid in [kernel.pid for kernel in spare_kernels]
        wait_for_exit(kernel_pid)
        [unused_kernel] = [kernel for kernel in spare_kernels if kernel.pid != kernel_pid]
        assert unused_kernel.status() != psutil.STATUS_ZOMBIE


def test_closed_connection_logs_no_traceback(directory, tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        start_probe_server(directory, stderr=log) as server,
    ):
        kernel = open_home_page(server, directory)[2]
        for _ in range(3):
            connection = connect_to_kernel(server, kernel, f"?token={server.token}")
            for _ in range(50):
                connection.send(create_message("comm_info_request"))
            connection.recv()
            connection.shutdown()
        connect_to_kernel(server, kernel, f"?token={server.token}").close()
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_server_shutdown_stops_kernels(directory):
    with start_probe_server(directory) as server:
        kernel_info = open_home_page(server, directory)[3]
        kernels = psutil.Process(server.pid).children()
    for kernel in kernels:
        wait_for_exit(kernel.pid)
    assert not Path(kernel_info["environment"]["IPYTHONDIR"]).exists()


def test_serve_raises_on_invalid_options(directory):
    run = directory / "run"
    (directory / "bad.csv").write_text("label\nyoga\n")
    (directory / "groups.csv").write_text("label,group\nknitting,crafts\n")
    (directory / "others.csv").write_text("path\nother.mp4\n")
    with socket.create_server(("127.0.0.1", 0)) as busy_socket:
        port = busy_socket.getsockname()[1]
        for runs, options, message in [
            ([run], {}, f"Port {port} is in use"),
            ([run, directory / "pages"], {}, "pages is not a run"),
            ([run], {"host": ""}, "--host is empty"),
            ([run], {"labels": directory / "absent.csv"}, "--labels: there is no"),
            ([run], {"hierarchy": directory / "bad.csv"}, "no column 'group'"),
            ([run, run], {"hierarchy": directory / "groups.csv"}, "knitting"),
            ([run], {"picks": directory / "bad.csv"}, "no column 'video'"),
            ([run], {"videos": directory / "others.csv"}, "none of the run's videos"),
        ]:
            with pytest.raises(InputError, match=message):
                serve_command(runs, port=port, **options)
