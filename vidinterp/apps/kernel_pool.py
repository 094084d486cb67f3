"""Spare kernels that build the dashboards before a browser requests one."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty
from typing import Any

from jupyter_client import AsyncKernelClient
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from jupyter_server.utils import ApiPath

SPARE_KERNEL_COUNT = 2  # for the landing page, and for the dashboard that is opened from it
PREPARED_PAGE_COUNT = 8  # in each spare kernel
_REFILL_DELAY_SECONDS = 1.5  # so that a starting kernel does not slow the page that is opening
_POLL_INTERVAL_SECONDS = 0.25
_PREPARATION_CODE = "from vidinterp.widgets.pages import prepare_page; prepare_page{arguments!r}"


class NonFlushingKernelClient(AsyncKernelClient):
    """Omits the 0.2 s for which Jupyter's client discards messages. nbclient ignores them."""

    async def wait_for_ready(self, timeout: float | None = None) -> None:
        """Wait until the kernel's output reaches this client."""
        async with asyncio.timeout(timeout):
            while True:
                self.kernel_info()  # The kernel publishes its status for each request.
                with suppress(Empty):
                    await self.get_iopub_msg(timeout=_POLL_INTERVAL_SECONDS)
                    return


class KernelPool(AsyncMappingKernelManager):
    """Gives each page a spare kernel, and starts another. A kernel serves only one page."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._spares: dict[str, asyncio.Task] = {}  # the task that prepares each, by kernel id
        self._refill_task: asyncio.Task | None = None
        self._spares_lock = asyncio.Lock()
        self._last_request = "home", ""  # the view and the query

    async def fill_pool(self, delay_seconds: float = 0) -> None:
        await asyncio.sleep(delay_seconds)
        async with self._spares_lock:
            while len(self._spares) < SPARE_KERNEL_COUNT:
                kernel_id = await super().start_kernel(path=ApiPath(""), kernel_name="python3")
                self._spares[kernel_id] = asyncio.create_task(self._prepare_kernel(kernel_id))

    async def wait_until_prepared(self, timeout_seconds: float) -> None:
        await asyncio.wait(self._spares.values(), timeout=timeout_seconds)

    async def start_kernel(self, **options: Any) -> str:  # type: ignore[override]
        """Return the id of the oldest spare kernel, or else of a new one."""
        environment = options["env"]
        view = environment["SCRIPT_NAME"].rpartition("/")[2].removesuffix(".ipynb")
        self._last_request = view, environment["QUERY_STRING"]
        async with self._spares_lock:
            if self._refill_task:
                self._refill_task.cancel()
            self._refill_task = asyncio.create_task(self.fill_pool(_REFILL_DELAY_SECONDS))
            while self._spares:
                kernel_id = next(iter(self._spares))
                await _cancel_task(self._spares.pop(kernel_id))
                if kernel_id in self:
                    self.get_kernel(kernel_id).last_activity = datetime.now(UTC)  # type: ignore[attr-defined]
                    return kernel_id
        return await super().start_kernel(**options)

    async def cull_kernel_if_idle(self, kernel_id: str) -> None:
        if kernel_id not in self._spares:
            await super().cull_kernel_if_idle(kernel_id)

    async def close_pool(self) -> None:
        """Stop every kernel."""
        async with self._spares_lock:
            for task in filter(None, [self._refill_task, *self._spares.values()]):
                await _cancel_task(task)
            await self.shutdown_all(now=True)

    async def _prepare_kernel(self, kernel_id: str) -> None:
        """Build one page at a time, so that a request waits for one page at most."""
        client = self.get_kernel(kernel_id).client()
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        last_request = self._last_request
        try:
            for index in range(PREPARED_PAGE_COUNT):
                code = _PREPARATION_CODE.format(arguments=(index, *last_request))
                await client.execute(code, silent=True, reply=True)  # type: ignore[call-arg, misc]
        finally:
            client.stop_channels()


async def _cancel_task(task: asyncio.Task) -> None:
    task.cancel()
    await asyncio.wait([task])
