import pytest

from lowtide.base.errors import UsageError
from lowtide.base.textfile import BOM, decode, read_text

CHINESE = "- [ ] 写周报 📅\r\n- [ ] plain\r\n"
WESTERN = "Größe,résumé,“quoted”,5 €\r\n"


@pytest.mark.parametrize(
    ("text", "codec"),
    [
        *[
            (mark + CHINESE, codec)
            for mark in ("", BOM)
            for codec in ("utf-8", "utf-16-le", "utf-16-be", "gb18030")
        ],
        (WESTERN, "utf-8"),
        (WESTERN, "cp1252"),
        ("résumés\r\n", "cp1252"),  # also valid GB18030
        ("", "utf-8"),
        ("- [ ] Relire les résumés\n- [ ] CORAÇÃO\n", "cp1252"),
        ("- [ ] 把本周的周报发给 the whole team\n- [ ] Check the logs\n", "gb18030"),
        ("BMW service: \x1b[31moverdue\x1b[0m", "utf-8"),  # begins like a bitmap
    ],
)
def test_a_file_reads_as_written_and_writes_back_byte_for_byte(tmp_path, text, codec):
    path = tmp_path / "file"
    path.write_bytes(text.encode(codec))
    assert decode(path.read_bytes(), path) == (text, codec)
    assert read_text(path) == text.removeprefix(BOM).replace("\r\n", "\n")


@pytest.mark.parametrize("raw", [b"PK\3\4\0\0\0\0\xff", b"\xef\xbb\xbfa\xff", b"\xff\xfea"])
def test_what_is_not_text_is_refused_by_name(raw):
    with pytest.raises(UsageError, match=r"jobs\.xlsx is not text"):
        decode(raw, "jobs.xlsx")


def test_an_accent_far_into_a_file_is_read():
    text = "plain words\n" * 100_000 + "résumés\n"
    assert decode(text.encode("cp1252"), "file") == (text, "cp1252")


@pytest.mark.parametrize("text", ["- [ ] a\n- [ ] b\n", "- [ ] résumé\n- [ ] 写周报\n" * 3])
def test_a_nul_anywhere_leaves_a_file_utf_8(text):
    for at in range(len(text) + 1):
        damaged = f"{text[:at]}\0{text[at:]}"
        assert decode(damaged.encode(), "file") == (damaged, "utf-8")


@pytest.mark.parametrize(
    ("text", "named", "codec"),
    [
        ("Отчёт", "Windows-1251", "cp1251"),
        (BOM + "a", "UTF-16", "utf-16-be"),
        ("é", "latin1", "iso8859-1"),
    ],
)
def test_a_named_encoding_overrules_the_guess(text, named, codec):
    assert decode(text.encode(codec), "file", encoding=named) == (text, codec)


@pytest.mark.parametrize("name", ["klingon", "base64", "rot13", ""])
def test_an_unknown_encoding_is_refused_by_name(name):
    with pytest.raises(UsageError, match=f"'{name}' is not an encoding"):
        decode(b"", "file", encoding=name)


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.md: No such file"):
        read_text(tmp_path / "gone.md")
