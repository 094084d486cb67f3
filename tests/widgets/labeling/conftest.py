import pytest

from vidinterp.widgets.labeling.propagated_targets import CHECKPOINT_VARIABLE


@pytest.fixture(scope="module", autouse=True)
def _no_sam2(tmp_path_factory):
    """The results must not depend on whether this machine has the default checkpoint."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(CHECKPOINT_VARIABLE, str(tmp_path_factory.mktemp("sam2") / "missing"))
        yield
