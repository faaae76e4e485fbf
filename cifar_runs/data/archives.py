"""Tar and zip archives, read into memory in one pass. Nothing is extracted, so path traversal is impossible."""

import posixpath
import tarfile
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

from cifar_runs.data import checks
from cifar_runs.data.tree import ArchiveMember, Node, is_system_file, open_file

SUFFIXES = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zip")
MAX_DEPTH = 64


def read_archive(file: Node) -> ArchiveMember:
    """Read a tar or zip file into an in-memory tree."""
    root = ArchiveMember("", file)
    is_zip = file.name.lower().endswith(".zip")
    with open_file(file) as stream, checks.wrap_decoder_errors(file, "a zip archive" if is_zip else "a tar archive"):
        for path, content in (_iter_zip_members if is_zip else _iter_tar_members)(file, stream):
            _insert_member(root, path, content)
    return root


def open_zip(stream: BinaryIO) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(stream)
    for member in archive.infolist():
        # A corrupt length field makes zipfile parse the following entries as a comment, and silently drop them.
        if b"PK\x01\x02" in member.comment + member.extra:
            raise zipfile.BadZipFile("corrupt central directory")
        # zipfile limits the decompressed size of a read only for deflate.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile("only deflate compression is supported")
    return archive


def _insert_member(root: ArchiveMember, path: str, content: bytes | None) -> None:
    # Some Windows tools write backslashes into zip files.
    names = [name for name in path.replace("\\", "/").split("/") if name not in ("", ".")]
    checks.check_limit(root, len(names), MAX_DEPTH, "directory levels")
    if not names or any(map(is_system_file, names)):
        return
    member = root
    for name in names:
        member = member.children.setdefault(name, ArchiveMember(name, member))
    if member.content not in (None, content):
        raise checks.create_error(member, "is in the archive twice, with different content.")
    member.content = content


def _iter_zip_members(file: Node, stream: BinaryIO) -> Iterator[tuple[str, bytes | None]]:
    with open_zip(stream) as archive:
        members = archive.infolist()
        _check_size(file, len(members), sum(member.file_size for member in members))
        for member in members:
            with archive.open(member) as member_stream:
                content = member_stream.read(member.file_size)
            yield member.filename, None if member.filename.endswith(("/", "\\")) else content


def _iter_tar_members(file: Node, stream: BinaryIO) -> Iterator[tuple[str, bytes | None]]:
    class SizeLimitedTarInfo(tarfile.TarInfo):
        # tarfile's hook for subclasses. Long names and pax headers are read whole, before a member is returned.
        def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
            if not self.isfile():
                checks.check_limit(file, self.size, checks.MAX_HEADER_BYTES, "bytes for a header")
            return super()._proc_member(archive)  # type: ignore[misc]

    contents: dict[str, bytes | None] = {}
    links: dict[str, str] = {}
    with tarfile.open(fileobj=stream, tarinfo=SizeLimitedTarInfo) as archive:
        total_bytes = 0
        for member_count, member in enumerate(archive, 1):
            total_bytes += max(member.size, 0)
            _check_size(file, member_count, total_bytes)
            if member.issym() or member.islnk():  # tarfile would follow each with a new pass over the file
                link_directory = posixpath.dirname(member.name) if member.issym() else ""
                links[member.name] = posixpath.normpath(posixpath.join(link_directory, member.linkname))
            else:
                member_stream = archive.extractfile(member)
                contents[posixpath.normpath(member.name)] = content = member_stream.read() if member_stream else None
                yield member.name, content
        _check_tar_end(archive)
    for name, target in links.items():
        yield name, contents.get(target) or b""  # a dangling link is an error only if it is read


def _check_tar_end(archive: tarfile.TarFile) -> None:
    """tarfile treats a truncated or corrupt header as the end of the archive, and stops before gzip's checksum."""
    assert archive.fileobj is not None
    has_end_block = archive.fileobj.tell() == archive.offset + tarfile.BLOCKSIZE
    if not has_end_block or any(archive.fileobj.read(16 * checks.MAX_HEADER_BYTES)):
        raise tarfile.ReadError("missing end-of-archive marker")


def _check_size(file: Node, member_count: int, total_bytes: int) -> None:
    checks.check_limit(file, member_count, checks.MAX_IMAGES, "files")
    checks.check_limit(file, total_bytes, checks.MAX_BYTES, "bytes of content")
