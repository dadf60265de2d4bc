"""Text files, in the encodings that editors and spreadsheets save them in."""

import codecs
import os
from collections.abc import Iterator
from contextlib import closing
from io import IncrementalNewlineDecoder
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

from lowtide.base.errors import UsageError

BOM = "\ufeff"
MIB = 2**20
_MOST_SAMPLED = 2 * MIB
ASCII_SUPERSETS = ("utf-8", "gb18030", "cp1252")  # those that a guess may take for one another
_GUESSED = (*ASCII_SUPERSETS, "ascii", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")


def check_encoding(name: str) -> str:
    """Python's own name for it."""
    try:
        "a".encode(name)  # A look-up alone would also accept codecs such as base64.
    except (LookupError, ValueError):
        raise UsageError(
            f"{name!r:.40} is not an encoding. Name one like utf-8, gb18030 or windows-1252."
        ) from None
    return codecs.lookup(name).name


def decode(raw: bytes, path: Path | str, *, encoding: str | None = None) -> tuple[str, str]:
    """The text, with its line ends and any byte order mark, and the codec that writes it back."""
    codec = _codec_of(raw, encoding)
    try:
        return raw.decode(codec), codec
    except UnicodeError:
        raise _not_text(path, codec, encoding) from None


def _not_text(path: Path | str, codec: str, named: str | None) -> UsageError:
    or_name_it = "" if named else ", or name its encoding"
    return UsageError(f"{path} is not text in {codec}. Save it as UTF-8{or_name_it}.")


def guess_encoding(raw: bytes) -> str:
    import chardet  # It is slow to import, and most commands have nothing to guess.

    found = chardet.detect(raw, include_encodings=_GUESSED, max_bytes=_MOST_SAMPLED)
    return found["encoding"] or "utf-8"  # It names none for what it takes to be binary.


def _codec_of(raw: bytes, encoding: str | None) -> str:
    codec = check_encoding(guess_encoding(raw) if encoding is None else encoding)
    if codec in ("ascii", "utf-8-sig"):  # What is written back may hold any character.
        codec = "utf-8"
    elif codec == "utf-16":  # This one would write every file back in the host's byte order.
        codec = "utf-16-be" if raw.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
    return codec


def read_at_most(file: BinaryIO, name: Path | str, most_bytes: int) -> bytes:
    """All of a file or a pipe. One that is too large is refused without reading the rest."""
    is_too_large = file.seekable() and _left_in(file) > most_bytes
    if is_too_large or len(raw := file.read(most_bytes + 1)) > most_bytes:
        raise _too_large(name, most_bytes)
    return raw


def _too_large(name: Path | str, most_bytes: int) -> UsageError:
    return UsageError(
        f"{name} is over the limit of {most_bytes // MIB:,} MiB. Check that it is the right "
        "file, or split it."
    )


def _left_in(file: BinaryIO) -> int:
    position, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    return size - position


def read_text(path: Path, *, encoding: str | None = None, most_bytes: int = 256 * MIB) -> str:
    """The file's text, without a byte order mark and with every line ending in a line feed."""
    with closing(Lines(path, encoding=encoding, most_bytes=most_bytes)) as lines:
        return "".join(lines)


class Lines:
    """The lines of `read_text`, in little memory. They come from a copy, so even those of a pipe
    can be read again, and are the same each time.
    """

    def __init__(
        self, path: Path, *, encoding: str | None = None, most_bytes: int = 256 * MIB
    ) -> None:
        self._path, self._named = path, encoding
        self._copy = SpooledTemporaryFile(_MOST_SAMPLED)  # noqa: SIM115
        try:
            for block in self._blocks(most_bytes):
                self._copy.write(block)
            self._copy.seek(0)
            # The extra byte tells the guess that the sample's last character may be cut.
            self._codec = _codec_of(self._copy.read(_MOST_SAMPLED + 1), encoding)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[str]:
        decoder = IncrementalNewlineDecoder(codecs.getincrementaldecoder(self._codec)(), True)
        position, begun = 0, list[str]()  # the parts of a line that goes on
        while True:
            self._copy.seek(position)  # Another reader may be under way.
            block = self._copy.read(MIB)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeError:
                raise _not_text(self._path, self._codec, self._named) from None
            *whole, rest = (text if position else text.removeprefix(BOM)).split("\n")
            if whole:
                whole[0], begun = "".join([*begun, whole[0]]), []
            begun.append(rest)
            yield from (f"{line}\n" for line in whole)
            if not block:
                break
            position += len(block)
        if rest := "".join(begun):
            yield rest

    def close(self) -> None:
        self._copy.close()

    def _blocks(self, most_bytes: int) -> Iterator[bytes]:
        try:
            with self._path.open("rb") as file:
                is_too_large = file.seekable() and _left_in(file) > most_bytes
                while not is_too_large and (block := file.read(MIB)):
                    is_too_large = self._copy.tell() + len(block) > most_bytes
                    if not is_too_large:
                        yield block
        except OSError as error:
            raise UsageError(
                f"cannot read {self._path}: {error.strerror}. Check the path."
            ) from None
        if is_too_large:
            raise _too_large(self._path, most_bytes)
