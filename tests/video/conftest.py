import pytest

from tests.helpers.encodings import ENCODINGS, FRAME_COUNT, SIZE
from tests.helpers.numbered_videos import write_numbered_video


@pytest.fixture(scope="session")
def get_video_path(tmp_path_factory):
    """Return a function from a key of ENCODINGS to the path of a video of FRAME_COUNT frames."""
    directory = tmp_path_factory.mktemp("encodings")

    def get_path(file_name):
        path = directory / file_name
        return (
            path
            if path.exists()
            else write_numbered_video(path, FRAME_COUNT, size=SIZE, **ENCODINGS[file_name])
        )

    return get_path
