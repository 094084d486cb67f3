"""Detecting truncation from a container's framing, for files that declare no length.

Each check returns True only on evidence: the file ends inside a unit of known size, or before a
format's end marker. Padding and other unknown bytes after the last unit are accepted.
"""

import mmap
from collections.abc import Callable
from pathlib import Path

_TS_SYNC_BYTE, _TS_PACKET_BYTES = 0x47, 188
_TS_STRIDES = (188, 192, 204)  # plain, with M2TS timestamps, and with error correction
_OGG_MAX_PAGE_BYTES, _OGG_HEADER_BYTES, _OGG_END_OF_STREAM = 65_307, 27, 0x04
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_PACKET_START = b"\x82\0\0"  # the error correction data of every data packet
_NUT_INDEX_START = bytes.fromhex("4e58dd672f23e64e")
_MXF_KEY_PREFIX = bytes.fromhex("060e2b34")
MATROSKA_SEGMENT = bytes.fromhex("18538067")
_MATROSKA_MEDIA = (bytes.fromhex("1f43b675"), b"\xa0", b"\xa3")  # Cluster, BlockGroup, SimpleBlock


def has_truncated_framing(path: Path, format_name: str, last_packet_offset: int) -> bool:
    """Return whether the framing of a non-empty file, in FFmpeg's `format_name`, is incomplete."""
    if format_name not in _TRUNCATION_CHECKS:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _TRUNCATION_CHECKS[format_name](data, max(last_packet_offset, 0))
        except IndexError:  # The file ends inside a header.
            return True


def _is_ts_truncated(data: mmap.mmap, _: int) -> bool:
    tail = data[-8 * max(_TS_STRIDES) :]
    # How far from the end the last of a regular series of sync bytes can be.
    distances = [
        distance
        for stride in _TS_STRIDES
        for distance in range(1, min(stride, len(tail) - stride) + 1)
        if set(tail[-distance::-stride]) == {_TS_SYNC_BYTE}
    ]
    return bool(distances) and max(distances) < _TS_PACKET_BYTES


def _is_program_stream_truncated(data: mmap.mmap, offset: int) -> bool:
    while data[offset : offset + 3] == b"\0\0\1" and (code := data[offset + 3]) > 0xB9:
        if code == 0xBA:  # a pack header, of MPEG-2 or else of MPEG-1
            offset += 14 + (data[offset + 13] & 7) if data[offset + 4] >> 6 == 1 else 12
        else:
            offset += 6 + (data[offset + 4] << 8 | data[offset + 5])
    return offset > len(data)


def _is_ogg_truncated(data: mmap.mmap, _: int) -> bool:
    offset = data.rfind(b"OggS\0", max(len(data) - _OGG_MAX_PAGE_BYTES - 4, 0))
    if offset < 0:
        return False
    table_offset = offset + _OGG_HEADER_BYTES
    body_offset = table_offset + data[table_offset - 1]
    end_offset = body_offset + sum(data[table_offset:body_offset])
    return end_offset > len(data) or not data[offset + 5] & _OGG_END_OF_STREAM


def _is_nut_truncated(data: mmap.mmap, _: int) -> bool:
    """The closing index, which FFmpeg also writes to a pipe, ends in its size and a checksum."""
    offset = max(len(data) - int.from_bytes(data[-12:-4]), 0)
    return data[offset : offset + 8] != _NUT_INDEX_START


def _is_gif_truncated(data: mmap.mmap, _: int) -> bool:
    def count_palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    offset = 13 + count_palette_bytes(data[10])
    while data[offset] in b"!,":  # An extension or an image. Without a trailer, indexing raises.
        offset += 2 if data[offset] == ord("!") else 11 + count_palette_bytes(data[offset + 9])
        while data[offset]:
            offset += 1 + data[offset]
        offset += 1
    return False


def _is_png_truncated(data: mmap.mmap, _: int) -> bool:
    offset = 8
    while offset < len(data) and data[offset + 4 : offset + 8] != b"IEND":
        offset += 12 + int.from_bytes(data[offset : offset + 4])
    return offset >= len(data)


def _is_matroska_truncated(data: mmap.mmap, _: int) -> bool:
    offset = 0
    while offset < len(data) and data[offset] >= 0x10:  # An element's id takes 1 to 4 bytes.
        size_offset = offset + 9 - data[offset].bit_length()
        width = 9 - data[size_offset].bit_length()
        mask = (1 << 7 * width) - 1
        size = int.from_bytes(data[size_offset : size_offset + width]) & mask
        element_id = data[offset:size_offset]
        # The children of a segment, and of an element of unknown size, are visited in turn.
        is_entered = size == mask or element_id == MATROSKA_SEGMENT
        offset = size_offset + width + (0 if is_entered else size)
        if offset > len(data):
            return element_id in _MATROSKA_MEDIA  # A truncated index loses no frame.
    return False


def _is_mp4_truncated(data: mmap.mmap, _: int) -> bool:
    offset = 0
    while (size := int.from_bytes(data[offset : offset + 4])) >= 8:
        if offset + size > len(data):
            return data[offset + 4 : offset + 8] in (b"moof", b"mdat")
        offset += size
    return False


def _is_asf_truncated(data: mmap.mmap, offset: int) -> bool:
    field_offset = data.find(ASF_FILE_PROPERTIES) + 92
    packet_bytes = int.from_bytes(data[field_offset : field_offset + 4], "little")
    while packet_bytes and data[offset : offset + 3] == _ASF_PACKET_START:
        offset += packet_bytes
    return offset > len(data)


def _is_mxf_truncated(data: mmap.mmap, offset: int) -> bool:
    while data[offset : offset + 4] == _MXF_KEY_PREFIX:  # a 16-byte key, a BER length, a value
        size, offset = data[offset + 16], offset + 17
        if size > 0x80:
            width = size - 0x80
            size = width + int.from_bytes(data[offset : offset + width])
        offset += size
    return offset > len(data)


def _is_ivf_truncated(data: mmap.mmap, offset: int) -> bool:
    return offset + 12 + int.from_bytes(data[offset : offset + 4], "little") != len(data)


def _is_dv_truncated(data: mmap.mmap, _: int) -> bool:
    return all(len(data) % frame_bytes for frame_bytes in (120_000, 144_000))  # NTSC and PAL


def _is_y4m_truncated(data: mmap.mmap, offset: int) -> bool:
    # FFmpeg drops a partial frame, so its marker follows the last packet.
    return data.find(b"FRAME\n", offset + 1) >= 0


def _is_mjpeg_truncated(data: mmap.mmap, _: int) -> bool:
    return data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xd8\xff")


_TRUNCATION_CHECKS: dict[str, Callable[[mmap.mmap, int], bool]] = {
    "apng": _is_png_truncated,
    "asf": _is_asf_truncated,
    "dv": _is_dv_truncated,
    "gif": _is_gif_truncated,
    "ivf": _is_ivf_truncated,
    "jpeg_pipe": _is_mjpeg_truncated,
    "matroska": _is_matroska_truncated,
    "mjpeg": _is_mjpeg_truncated,
    "mov": _is_mp4_truncated,
    "mpeg": _is_program_stream_truncated,
    "mpegts": _is_ts_truncated,
    "mxf": _is_mxf_truncated,
    "nut": _is_nut_truncated,
    "ogg": _is_ogg_truncated,
    "yuv4mpegpipe": _is_y4m_truncated,
}
