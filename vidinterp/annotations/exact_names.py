"""Video names that need no normalization, which can merge clip_1.mp4 and "clip (1).mp4"."""

from pathlib import Path

from vidinterp.annotations.video_matcher import create_video_slug, split_path
from vidinterp.annotations.video_resolver import VideoResolver


def is_exact_name(name: str, video_id: str, resolver: VideoResolver) -> bool:
    """Return whether `name` matches `video_id` without normalization."""
    if name == video_id:
        return True
    own_name = split_path(resolver.get_path(video_id))[-1]
    return split_path(name)[-1] in (own_name, Path(own_name).stem, create_video_slug(video_id))


def correct_name(name: str, video_id: str, resolver: VideoResolver) -> str:
    """Return a name that also means `video_id` in a manifest with more videos."""
    if is_exact_name(name, video_id, resolver):
        return name
    # The reader rejects names of one video whose directories differ.
    directories, own_name = split_path(name)[:-1], split_path(resolver.get_path(video_id))[-1]
    return "/".join([*directories, own_name]) if directories else video_id
