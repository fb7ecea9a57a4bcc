"""Listing and reading the members of zip and tar archives where they are."""

import bz2
import errno
import gzip
import io
import lzma
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from streamkit.errors import ConfigError, DataError, SampleError, StoreError, StreamkitError
from streamkit.sources.files.listing import File, Member, where
from streamkit.sources.files.names import is_junk
from streamkit.sources.files.open_files import open_files
from streamkit.sources.limits import LARGEST_SAMPLE, TooLarge, check_growth
from streamkit.stores import Store
from streamkit.units import KB, MB, format_size

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
_MOST_OPEN_STREAMS = 8
_GAP, _LONGEST_READ = 256 * KB, 64 * MB


class _StreamPosition(NamedTuple):
    """How far an open stream has come in a compressed archive."""

    archive: str
    at: int


def _decompressor(archive: str) -> Callable[[IO[bytes]], Any] | None:
    return next((opener for end, opener in _DECOMPRESSORS.items() if archive.lower().endswith(end)), None)


def is_compressed(archive: str) -> bool:
    """Whether this archive can only be read from its start."""
    return _decompressor(archive) is not None


@contextmanager
def _reading(url: str) -> Iterator[None]:
    """Turns the errors of zip, tar and their codecs into ours, which name the archive."""
    try:
        yield
    except StreamkitError:
        raise
    except TooLarge as error:
        raise DataError(f"The archive {url} cannot be read: {error}.") from None
    except (*_DAMAGE, NotImplementedError, ValueError) as error:
        # gzip and bz2 report damage as an OSError without a number, and a wrong offset gives EINVAL.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise StoreError(f"Cannot read {url}: {error}. Check its disk, and run again.") from error
        raise DataError(
            f"The archive {url} is damaged or cut short ({error}). Copy or make it again."
        ) from None


def list_members(store: Store, archive: File) -> list[tuple[str, int, Member]]:
    """The name, size and place of each file in an archive."""
    url = store.url_of(archive.name)
    with _reading(url), store.open(archive.name, archive.size) as file:
        lister = _zip_members if archive.name.lower().endswith(".zip") else _tar_members
        found = [(_safe_name(name, url), size, member) for name, size, member in lister(file, archive)]
    members: dict[str, tuple[str, int, Member]] = {}
    for name, size, member in found:
        if size >= LARGEST_SAMPLE:
            raise DataError(f"{name} in {url} takes {format_size(size)}; the limit is 4GB. Unpack it first.")
        if members.setdefault(name, (name, size, member))[2] != member and not is_junk(name):
            raise ConfigError(
                f"{name} is in {url} twice, so one would be lost. Make the archive again with a name for "
                "each; or unpack it, which keeps the last."
            )
    return list(members.values())


def _safe_name(name: str, url: str) -> str:
    parts = name.replace("\\", "/").split("/")
    if ".." in parts:
        raise DataError(f"The member {name!r:.100} leaves the archive {url}. Make it again without '..'.")
    return "/".join(part for part in parts if part not in ("", "."))


def _zip_members(file: IO[bytes], archive: File) -> Iterator[tuple[str, int, Member]]:
    try:
        opened = zipfile.ZipFile(file, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    except UnicodeDecodeError:
        opened = zipfile.ZipFile(file)
    with opened:
        infos = sorted(opened.infolist(), key=lambda info: info.header_offset)
        ends = [info.header_offset for info in infos[1:]] + [opened.start_dir]
    check_growth(sum(info.file_size for info in infos), archive.size)
    for info, end in zip(infos, ends, strict=False):
        if info.flag_bits & 1:
            raise DataError(f"{info.filename} in {archive.name} is encrypted. Unpack the archive first.")
        if not info.filename.endswith(("/", "\\")):
            place = Member(archive.name, archive.size, info.header_offset, end, info.compress_type, info.CRC)
            yield info.filename, info.file_size, place


def _tar_members(file: IO[bytes], archive: File) -> Iterator[tuple[str, int, Member]]:
    decompress = _decompressor(archive.name)
    stream = decompress(file) if decompress else file
    places: dict[str, Member] = {}
    with tarfile.open(fileobj=stream, mode="r:") as opened:
        while info := opened.next():
            opened.members.clear()  # type: ignore[attr-defined]
            if info.issparse():
                raise tarfile.ReadError(f"{info.name} is a sparse file")
            if info.isreg():
                place = Member(archive.name, archive.size, info.offset_data, info.offset_data + info.size)
            elif info.islnk() or info.issym():
                folder = posixpath.dirname(info.name) if info.issym() else ""
                # A link to something that is not here reads as an empty span, and so fails by name.
                nowhere = Member(archive.name, archive.size, -1, -1)
                place = places.get(posixpath.normpath(posixpath.join(folder, info.linkname)), nowhere)
            else:
                continue
            check_growth(place.end, archive.size)
            places[posixpath.normpath(info.name)] = place
            yield info.name, place.end - place.start, place
        # tarfile takes a missing or damaged header for the end, where a whole archive has only zeros.
        if stream.tell() < opened.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it has no end mark")
        while rest := stream.read(MB):
            if rest.strip(b"\0"):
                raise tarfile.ReadError("a member's header is not valid")


def read_members(store: Store, files: Sequence[File]) -> Iterator[tuple[File, bytes | SampleError]]:
    """The content of files in one archive, in the order that is cheapest."""
    placed = sorted(
        ((file.member, file) for file in set(files) if file.member), key=lambda pair: pair[0][2:4]
    )
    run: list[tuple[Member, File]] = []
    for member, file in placed:
        if member.start < 0:
            yield file, SampleError(f"{where(store, file)} is a link to a file that is not before it.")
            continue
        if run and (member.start - run[-1][0].end > _GAP or member.end - run[0][0].start > _LONGEST_READ):
            yield from _read_run(store, run)
            run = []
        run.append((member, file))
    if run:
        yield from _read_run(store, run)


def _read_run(store: Store, run: list[tuple[Member, File]]) -> Iterator[tuple[File, bytes | SampleError]]:
    """The content of members that lie close together, from one read."""
    first, end = run[0][0], max(member.end for member, _ in run)
    if is_compressed(first.archive):
        data = _read_stream(store, first, end)
    else:
        data = store.read_range(first.archive, first.start, end)
    for member, file in run:
        stored = data[member.start - first.start : member.end - first.start]
        try:
            yield file, stored if member.method is None else _unzip(stored, member, file.size)
        except (*_DAMAGE, NotImplementedError) as error:
            yield file, SampleError(f"{where(store, file)} cannot be unpacked ({error}).")


def _unzip(stored: bytes, member: Member, size: int) -> bytes:
    """A zip member's content, from its local header and the compressed bytes after it."""
    # Not `ZipFile.read`, for which each worker would hold the whole directory: 500MB for a million members.
    info = zipfile.ZipInfo()
    start = 30 + sum(struct.unpack_from("<HH", stored, 26))  # the local header, its name and its extras
    info.compress_type, info.CRC = member.method or 0, member.crc
    info.compress_size, info.file_size = len(stored) - start, size
    with zipfile.ZipExtFile(io.BytesIO(stored[start:]), "r", info) as file:
        return file.read(size + 1)


def _read_stream(store: Store, member: Member, end: int) -> bytes:
    """The bytes from `member` up to `end` in a compressed archive, from the nearest open stream before it."""
    # A sample's files may lie in several stretches (`A/`, then `B/`), and each keeps its own stream.
    streams = open_files(store)
    places = [place for place in streams if isinstance(place, _StreamPosition)]
    behind = [place for place in places if place.archive == member.archive and place.at <= member.start]
    if behind:
        stream = streams.pop(max(behind))
    else:
        if len(places) >= _MOST_OPEN_STREAMS:
            streams.pop(places[0]).close()
        opener = _decompressor(member.archive)
        assert opener is not None
        stream = opener(store.open(member.archive, member.archive_size))
    with _reading(store.url_of(member.archive)):
        stream.seek(member.start)
        data: bytes = stream.read(end - member.start)
    streams[_StreamPosition(member.archive, end)] = stream
    return data
