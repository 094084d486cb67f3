"""Start `vidinterp serve` for a test."""

import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple


class RunningServer(NamedTuple):
    url: str  # such as http://127.0.0.1:41234, with no final slash
    token: str
    pid: int

    def get_url(self, view=None, run=0):
        """Return the printed link, or the link to one page."""
        page = f"voila/render/{view}.ipynb?run={run}&" if view else "?"
        return f"{self.url}/{page}token={self.token}"


@contextmanager
def start_server(*arguments, prelude="", **popen_options):
    """Serve on a free port, with the command's `arguments`, after running the code `prelude`."""
    code = f"{prelude}\nimport runpy\nrunpy.run_module('vidinterp', run_name='__main__')"
    command = [sys.executable, "-P", "-c", code, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            url, _, token = process.stdout.readline().strip().partition("/?token=")
            assert token, "the server did not start: see its stderr"
            yield RunningServer(url, token, process.pid)
        finally:
            process.terminate()
            process.wait(30)
