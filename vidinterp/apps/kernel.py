"""The kernel specification for dashboards and report notebooks."""

import sys
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager


class CurrentInterpreterSpecManager(KernelSpecManager):
    """Offers one kernel, which runs `sys.executable`, and ignores the installed kernelspecs."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=argv, display_name="vidinterp", language="python")

    def get_all_specs(self) -> dict[str, Any]:
        return {"python3": {"resource_dir": "", "spec": self.get_kernel_spec("").to_dict()}}
