"""Detecting a truncated video file, which FFmpeg's demuxers treat as a shorter video."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

MP4_BOX_TYPES = b"mdat", b"moof", b"moov"
# Matroska's Segment, Cluster, SimpleBlock and BlockGroup.
EBML_IDS = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa3", b"\xa0"
TS_SYNC_BYTE = 0x47
TS_PACKET_LAYOUTS = (188, 188), (192, 188), (204, 204)  # size, and bytes from sync byte to end

# Reads the header of one element. Returns the number of bytes up to the next header (None if there
# is none), and whether the element holds media data: cameras append arbitrary bytes to their files.
type HeaderReader = Callable[[BinaryIO], tuple[int | None, bool]]


def read_riff_header(file: BinaryIO) -> tuple[int | None, bool]:
    chunk_type, size = struct.unpack("<4sI", file.read(8))
    is_known = chunk_type == b"RIFF" and size != 0xFFFFFFFF  # the size of a file written to a pipe
    return size if is_known else None, True


def read_mp4_header(file: BinaryIO) -> tuple[int | None, bool]:
    size, box_type = struct.unpack(">I4s", file.read(8))
    size = int.from_bytes(file.read(8)) - 16 if size == 1 else size - 8
    return size if size >= 0 else None, box_type in MP4_BOX_TYPES


def read_ebml_header(file: BinaryIO) -> tuple[int | None, bool]:
    fields = []
    for _ in range(2):  # the ID and the size: the leading zero bits give each one's length
        (first_byte,) = struct.unpack("B", file.read(1))
        if not first_byte:
            return None, False
        fields.append(bytes([first_byte]) + file.read(8 - first_byte.bit_length()))
    mask = 2 ** (7 * len(fields[1])) - 1
    size = int.from_bytes(fields[1]) & mask
    # All ones is the unknown size of a live recording. The element's first child follows.
    return 0 if size == mask else size, fields[0] in EBML_IDS


HEADER_READERS: dict[str, HeaderReader] = {
    "avi": read_riff_header,
    "mov": read_mp4_header,
    "matroska": read_ebml_header,
}


def is_truncated(path: Path, format_name: str) -> bool:
    """Whether the file ends inside an element of its container. `format_name` is FFmpeg's."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if format_name == "mpegts":
            file.seek(max(0, file_size - 408))
            tail = file.read().rjust(408, bytes([TS_SYNC_BYTE]))
            return any(tail) and not any(  # zeros are the padding of a preallocated file
                tail[-offset] == tail[-offset - size] == TS_SYNC_BYTE
                for size, offset in TS_PACKET_LAYOUTS
            )
        read_header = HEADER_READERS.get(format_name.partition(",")[0])
        while read_header and file.tell() + 8 <= file_size:
            size, is_media = read_header(file)
            if size is None:
                break
            if file.tell() + size > file_size:
                return is_media
            file.seek(size, os.SEEK_CUR)
    return False
