"""The encoder options of the test videos, and functions that cut and read those files."""

from tests.helpers.numbered_videos import read_frame_number

SIZE = (80, 48)
FRAME_COUNT = 300
X264 = {"g": "24", "x264-params": "b-adapt=0:bframes=3:scenecut=0"}
OPEN_GOP = {"g": "24", "x264-params": "b-adapt=0:bframes=3:scenecut=0:open-gop=1"}
X265 = {"g": "24", "preset": "ultrafast", "x265-params": "log-level=none:pools=none"}
LAYERED = X265 | {"x265-params": X265["x265-params"] + ":temporal-layers=3"}
MPEG = {"g": "24", "bf": "2", "qmax": "4"}
VPX = {"g": "24", "deadline": "realtime", "cpu-used": "8"}
ENCODINGS = {
    "h264.mp4": {"options": X264},
    "open_gop.mp4": {"options": OPEN_GOP},
    "fragmented.mp4": {"options": X264, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "dash.mp4": {"options": X264, "muxer": {"movflags": "frag_keyframe+dash+global_sidx"}},
    "intra_refresh.mp4": {"options": {"g": "24", "intra-refresh": "1"}},
    "interlaced.mts": {"options": X264 | {"flags": "+ildct+ilme"}},
    "h264.ts": {"options": OPEN_GOP},
    "h264.mkv": {"options": OPEN_GOP},
    "live.mkv": {"options": X264, "muxer": {"live": "1"}},
    "h264.flv": {"options": X264},
    "h264.avi": {"options": X264},
    "raw.h264": {"options": X264},
    "hevc.mov": {"codec": "libx265", "options": X265},
    "layered.mp4": {"codec": "libx265", "options": LAYERED},
    "raw.hevc": {"codec": "libx265", "options": X265},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "24", "qmax": "4"}},
    "mpeg4_b.avi": {"codec": "mpeg4", "options": MPEG},
    "mpeg1.mpg": {"codec": "mpeg1video", "options": MPEG},
    "mpeg2.vob": {"codec": "mpeg2video", "options": MPEG},
    "mpeg2.ts": {"codec": "mpeg2video", "options": MPEG},
    "wmv2.wmv": {"codec": "wmv2", "options": {"qmax": "4"}},
    "sorenson.flv": {"codec": "flv", "options": {"qmax": "4"}},
    "vp8.webm": {"codec": "libvpx", "options": VPX},
    "vp9.webm": {"codec": "libvpx-vp9", "options": VPX},
    "prores.mov": {
        "codec": "prores",
        "prepare": lambda s: setattr(s.codec_context, "pix_fmt", "yuv422p10le"),
    },
    "anim.gif": {"codec": "gif", "prepare": lambda s: setattr(s.codec_context, "pix_fmt", "rgb8")},
    "raw.y4m": {"codec": "rawvideo"},
}


def read_frame_numbers(video, indices=None):
    return [read_frame_number(frame) for _, frame in video.stream(indices)]


def copy_byte_range(source, path, start=0.0, end=1.0, unit=1):
    content = source.read_bytes()
    first, stop = (int(len(content) * fraction) // unit * unit for fraction in (start, end))
    path.write_bytes(content[first:stop])
    return path
