"""Writes a folder as a .tar.xz, and compresses its third-party libraries only when they change.

An xz file may hold several streams, which unpack as one. The first has the libraries, is compressed
hard, and is kept for the next time. The second has the rest, and is compressed quickly.
"""

import argparse
import hashlib
import io
import lzma
import tarfile
import tempfile
from pathlib import Path


def write_members(paths: list[Path], parent: Path, is_last: bool) -> bytes:
    """Gives the same bytes for the same contents."""

    def strip(member: tarfile.TarInfo) -> tarfile.TarInfo:
        return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in paths:
            archive.add(path, path.relative_to(parent), recursive=False, filter=strip)
        before_end_mark = buffer.tell()
    return buffer.getvalue() if is_last else buffer.getvalue()[:before_end_mark]


def compress(data: bytes, preset: int) -> bytes:
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": preset}]
    return lzma.compress(data, filters=filters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="a folder")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    libraries = sorted(folder.glob("lib/lockstep/*.so*"))
    rest = sorted(set(folder.rglob("*")) - set(libraries))
    members = write_members(libraries, folder.parent, is_last=False)
    kept = arguments.cache / f"{hashlib.sha256(members).hexdigest()}.xz"
    if not kept.exists():
        arguments.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=arguments.cache, delete=False) as file:
            file.write(compress(members, preset=4))
        Path(file.name).replace(kept)
    ours = compress(write_members(rest, folder.parent, is_last=True), preset=1)
    arguments.archive.write_bytes(kept.read_bytes() + ours)


if __name__ == "__main__":
    main()
