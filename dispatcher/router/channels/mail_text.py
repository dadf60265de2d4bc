"""What a mail says: all of its text, in the order in which a reader sees it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from email.errors import HeaderParseError
from email.header import decode_header
from email.message import EmailMessage
from itertools import islice
from typing import cast

from lowtide.base import textfile
from lowtide.base.text import one_line

# Mail programs name a charset, and use the characters of its superset. Python lacks some names.
_CODEC_OF = {
    label: codec
    for codec, labels in {
        "gb18030": "gb2312 gbk x-gbk gb_2312-80 csgb2312 euc-cn",
        "cp950": "big5 x-x-big5",
        "cp932": "shift_jis shift-jis x-sjis windows-31j",
        "iso2022_jp_ext": "iso-2022-jp",
        "cp949": "euc-kr ks_c_5601-1987 windows-949",
        "cp1252": "iso-8859-1 latin1",
        "cp1254": "iso-8859-9",
        "cp874": "windows-874 tis-620 iso-8859-11",
        "iso8859_8": "iso-8859-8-i",
        "mac_roman": "x-mac-roman",
    }.items()
    for label in labels.split()
}
_CHARSET_IN_PAGE = re.compile(rb"""<meta[^<>]{0,200}charset=["']?([\w-]+)""", re.IGNORECASE)
_LINK = re.compile(r"\[([^][]*)\]\((https?://[^\s)]{1,2000})")
_MOST_LINKS = 100
_OUR_NOTE = re.compile(r"^\[(?:not read|link|image)\b.*\]$", re.MULTILINE)
_ENCODED_WORDS = re.compile(rb"((?:=\?[\w*-]+\?[bBqQ]\?[ ->@-~]*\?=(?: (?==\?))?)+)")
_FLOWED_LINE = re.compile(r"(>*) ?(.*)")
# Where a mail program's signature or its quotation of the last mail begins.
_END_OF_OWN_WORDS = re.compile(
    r"^(?:-- ?$|>|[-_]{5,}(?! ?Forwarded)|Sent from my |Get Outlook for |From: |发自我的"
    r"|发件人[:：]|On .{0,200}(?:\n.{0,200})?wrote:$|.{0,200}写道[:：]$)",
    re.MULTILINE,
)


def subject_of(mail: EmailMessage) -> str:
    given = next((value for name, value in mail.raw_items() if name.lower() == "subject"), "")
    raw = b" ".join(str(given).encode(errors="surrogateescape").split())
    own_charset = next(filter(None, mail.get_charsets()), None)
    return " ".join("".join(_words(raw, own_charset)).split())


def body_of(mail: EmailMessage) -> str:
    """What is not read is named in its place, unless the mail has no text at all."""
    pieces = list(_pieces(mail))
    if not any(isinstance(piece, str) for piece in pieces):
        return ""
    return "\n\n".join(piece if isinstance(piece, str) else _note(piece) for piece in pieces)


def own_words(body: str) -> str:
    """Without the signature and the quoted mail. All of it, if it goes on after a quotation."""
    body = _OUR_NOTE.sub("", body)
    if re.search(r"^>.*\n+(?!>|-- ?$)\S", body, re.MULTILINE):
        return body
    return _END_OF_OWN_WORDS.split(body, maxsplit=1)[0].strip()


def _pieces(part: EmailMessage) -> Iterator[str | EmailMessage]:
    """Each text, and each part that is not read."""
    kind = part.get_content_type()
    children = cast(list[EmailMessage], part.get_payload()) if part.is_multipart() else []
    if kind == "multipart/alternative":
        plain_first = sorted(children, key=lambda child: child.get_content_type() != "text/plain")
        if forms := list(filter(None, map(body_of, plain_first))):
            # Some programs leave a link's address out of the plain form.
            links = {url: label for form in forms[1:] for label, url in _LINK.findall(form)}
            yield forms[0]
            lacking = (url for url in islice(links, _MOST_LINKS) if url.rstrip("/") not in forms[0])
            yield from (f"[link: {one_line(links[url])} {url}]" for url in lacking)
    elif kind == "message/rfc822":
        for inner in children:
            yield f"--- Forwarded mail: {subject_of(inner)} ---"
            yield from _pieces(inner)
    elif part.get_content_maintype() == "multipart" and children:
        for child in children[:1] if kind == "multipart/signed" else children:
            # The pictures of a page are named where the page shows them.
            if kind != "multipart/related" or child.get_content_maintype() != "image":
                yield from _pieces(child)
    elif kind not in ("text/plain", "text/html") or part.is_attachment():
        yield part
    elif text := _text_of(part):
        yield text


def _note(part: EmailMessage) -> str:
    return f"[not read: {one_line(part.get_filename() or part.get_content_type(), 100)}]"


def _text_of(part: EmailMessage) -> str:
    data, charset = cast(bytes, part.get_payload(decode=True)), part.get_content_charset()
    if part.get_content_subtype() == "html":
        from lowtide.dispatcher.router.channels.mail_html import to_text

        named = _CHARSET_IN_PAGE.search(data[:4096])
        return to_text(_decoded(data, charset or (named and named[1].decode()) or None))
    text = _decoded(data, charset)
    if str(part.get_param("format")).lower() == "flowed":
        text = _unflowed(text, deletes_space=str(part.get_param("delsp")).lower() == "yes")
    return text.strip()


def _words(header: bytes, own_charset: str | None) -> Iterator[str]:
    """Its encoded words, and what lies between them, which is in UTF-8 or in the body's charset."""
    for place, run in enumerate(_ENCODED_WORDS.split(header)):
        if place % 2:
            with suppress(HeaderParseError):
                words = decode_header(run.decode())
                yield "".join(_decoded(w, c) if isinstance(w, bytes) else w for w, c in words)
                continue
        try:
            yield run.decode()
        except UnicodeError:
            yield _decoded(run, None if own_charset == "utf-8" else own_charset)


def _decoded(data: bytes, charset: str | None) -> str:
    """With line feeds. Without a charset that says anything, it is guessed as a file's is."""
    label = (charset or "").lower().partition("*")[0]
    try:
        if label in ("ascii", "us-ascii"):
            raise LookupError
        text = data.decode(_CODEC_OF.get(label, label), errors="replace")
    except (LookupError, ValueError):
        text = data.decode(textfile.guess_encoding(data), errors="replace")
    return re.sub(r"\r\n?", "\n", text.removeprefix(textfile.BOM))


def _unflowed(text: str, *, deletes_space: bool) -> str:
    """RFC 3676: a line that ends in a space goes on in the next that is quoted as deeply."""
    pieces: list[str] = []
    flowing_in = None
    for quotes, line in (_FLOWED_LINE.findall(line)[0] for line in text.split("\n")):
        is_signature_line = line == "-- "
        if quotes != flowing_in or is_signature_line:
            pieces.append(f"\n{quotes} " if quotes else "\n")
        flows = line.endswith(" ") and not is_signature_line
        pieces.append(line[:-1] if flows and deletes_space else line)
        flowing_in = quotes if flows else None
    return "".join(pieces)
