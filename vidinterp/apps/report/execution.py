"""Executing notebooks with papermill, including the detection of failures that it ignores."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from threading import Event, get_ident
from typing import Any

import nbformat
import papermill
from jupyter_client.manager import KernelManager
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine, papermill_engines
from papermill.translators import PythonTranslator

from vidinterp.apps.kernel import CurrentInterpreterSpecManager
from vidinterp.apps.notebook import get_page_outputs
from vidinterp.apps.report.plan import Notebook, is_injected_cell
from vidinterp.errors import InputError
from vidinterp.utils.formatting import shorten_paths
from vidinterp.utils.log import logger, track_progress
from vidinterp.utils.resources import get_cpu_count

_MAX_KERNELS = 8
_PAGE_CALL_PATTERN = re.compile(r"^[^#\n]*\bpage\.(figure|table)\(", re.MULTILINE)


class _StrictClient(PapermillNotebookClient):
    """Raises InputError at the first error that the kernel reports, even a handled one."""

    file_name: str
    cancelled: Event
    error: str | None = None

    def process_message(self, message: dict[str, Any], *args: Any) -> Any:
        # This also receives a sys.exit(0), and an exception that a widget catches.
        if message["msg_type"] == "error":
            self._record_error(message["content"]["ename"], message["content"]["evalue"])
        return super().process_message(message, *args)

    def execute_cell(self, cell: NotebookNode, *args: Any) -> None:  # type: ignore[override]
        try:
            super().execute_cell(cell, *args)
        except CellExecutionError as error:
            # A failing %magic sends no error message: only its execute reply reports it.
            self._record_error(error.ename, error.evalue)
        except CellTimeoutError:
            self.error = self.error or f"it took over {self.timeout} s. Raise --timeout."
        except DeadKernelError:
            self.error = self.error or "the kernel died. It may have run out of memory."
        if self.error or self.cancelled.is_set():
            location = _format_cell_location(self.file_name, self.nb, cell)
            raise InputError(f"{location}: {self.error or 'cancelled'}")

    def _record_error(self, name: str, text: str) -> None:
        self.error = self.error or (text if name == "InputError" else f"{name}: {text}")


class _StrictEngine(Engine):
    """Runs `_StrictClient` on a started kernel, which is reset after a bundled notebook."""

    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **options: Any) -> None:
        notebook: Notebook = options["notebook"]
        client = _StrictClient(
            nb_man, options["km"], timeout=options["timeout"], shutdown_kernel="immediate"
        )
        client.file_name, client.cancelled = notebook.file_name, options["cancelled"]
        client.iopub_timeout, client.startup_timeout = 60, 300
        try:
            client.execute(cleanup_kc=not notebook.is_bundled)
            if client.kc:
                client.wait_for_reply(client.kc.execute("%reset -f", silent=True))
        except DeadKernelError:
            raise InputError(f"{notebook.file_name}: the kernel died.") from None
        finally:
            if client.kc:
                client.kc.stop_channels()


papermill_engines.register("vidinterp", _StrictEngine)


def execute_notebooks(
    notebooks: list[Notebook], directory: Path, timeout_seconds: int
) -> dict[str, NotebookNode]:
    """Execute `notebooks` in parallel, write them to `directory`/notebooks, and return them."""
    cancelled = Event()
    with ExitStack() as kernels, ThreadPoolExecutor(min(get_cpu_count(), _MAX_KERNELS)) as pool:
        get_kernel = cache(lambda key: kernels.enter_context(_start_kernel()))

        def execute_notebook(notebook: Notebook) -> NotebookNode:
            # Imports take half of a notebook's time, so bundled ones share a kernel per thread.
            kernel = get_kernel(get_ident() if notebook.is_bundled else notebook.file_name)
            options = {"km": kernel, "timeout": timeout_seconds, "cancelled": cancelled}
            return _run_papermill(notebook, directory, options)

        futures = {nb.file_name: pool.submit(execute_notebook, nb) for nb in notebooks}
        try:
            completed = as_completed(futures.values())
            for future in track_progress(completed, "Running", "notebook", total=len(futures)):
                future.result()
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)

    executed = {name: future.result() for name, future in futures.items()}
    _check_page_outputs(executed, directory)
    for line in dict.fromkeys(line for node in executed.values() for line in _pop_stderr(node)):
        logger.warning(line)
    (directory / "notebooks").mkdir()
    for name, node in executed.items():
        nbformat.write(node, directory / "notebooks" / name)
    return executed


@contextmanager
def _start_kernel() -> Iterator[KernelManager]:
    # Other users of a machine can connect to a kernel's TCP ports, but not to sockets in a private
    # directory. A socket's path must be short, which $TMPDIR often is not.
    is_posix = os.name == "posix"
    with tempfile.TemporaryDirectory(dir="/tmp" if is_posix else None) as directory:
        kernel = KernelManager(
            kernel_spec_manager=CurrentInterpreterSpecManager(),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
            connection_file=f"{directory}/kernel.json",
            **({"transport": "ipc", "ip": f"{directory}/socket"} if is_posix else {}),
        )
        # The kernel must run neither a file in the working directory nor an IPython profile.
        arguments = ["--InteractiveShellApp.ignore_cwd=True", "--HistoryManager.enabled=False"]
        kernel.start_kernel(extra_arguments=arguments, env=os.environ | {"IPYTHONDIR": directory})
        try:
            yield kernel
        finally:
            if kernel.has_kernel:
                kernel.shutdown_kernel(now=True)


def _run_papermill(notebook: Notebook, directory: Path, options: dict[str, Any]) -> NotebookNode:
    """Execute `notebook` with the engine's `options`. The result's parameters have no paths."""
    arguments = json.loads(json.dumps(notebook.arguments, default=str))  # Paths become strings.
    output = {"out": str(directory.absolute())} if "out" in notebook.defaults else {}
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook.node.metadata.update(kernelspec=kernelspec, papermill={})
    options = options | {"engine_name": "vidinterp", "progress_bar": False, "notebook": notebook}
    node = papermill.execute_notebook(notebook.node, None, arguments | output, **options)
    del node.metadata.papermill["input_path"]  # It holds the whole input notebook.
    arguments = node.metadata.papermill["parameters"] = shorten_paths(arguments)
    for cell in filter(is_injected_cell, node.cells):
        cell.source = PythonTranslator.codify(arguments, "Parameters, with the paths shortened")
    return node


def _check_page_outputs(executed: dict[str, NotebookNode], directory: Path) -> None:
    """Raise InputError for a figure or table that is missing, or whose file name is repeated."""
    written: set[str] = set()
    for name, node in executed.items():
        for cell in node.cells:
            outputs, location = get_page_outputs(cell), _format_cell_location(name, node, cell)
            call = cell.cell_type == "code" and _PAGE_CALL_PATTERN.search(cell.source)
            if call and not outputs:
                raise InputError(f"{location}: its {call[1]} is missing, and it shows no note.")
            for file in (file for output in outputs for file in output["files"]):
                if file in written:
                    raise InputError(f"{location}: {file} was already written. Use another name.")
                if not (directory / file).is_file():
                    raise InputError(f"{location}: {file} is missing. Pass `out` to Page.")
                written.add(file)


def _pop_stderr(node: NotebookNode) -> Iterator[str]:
    """Remove the stderr outputs of `node`, which may contain paths, and yield their lines."""
    for cell in node.cells:
        for output in [item for item in cell.get("outputs", []) if item.get("name") == "stderr"]:
            cell.outputs.remove(output)
            yield from filter(None, output.text.splitlines())


def _format_cell_location(file_name: str, node: NotebookNode, cell: NotebookNode) -> str:
    """Name `cell` by its first line, and its number in the notebook before parameter injection."""
    original_cells = [other for other in node.cells if not is_injected_cell(other)]
    line = cell.source.strip().partition("\n")[0]
    for number, other in enumerate(original_cells, 1):
        if other is cell:
            return f"{file_name}, cell {number} ({line[:50]}{'...' * (len(line) > 50)})"
    return file_name
