"""Bytes are decompressed by suffix and decoded as named, or refused with the fix."""

import gzip
import io
import sys
import tarfile
import zipfile

import pytest
from corpus_formats import COMPRESSORS

from pert_jax.errors import InputError
from pert_jax.reading import lines, spans
from pert_jax.reading.documents import Corpus

TEXT = "The cat sat.\n今天天氣很好。😀\n"
WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
NOT_TEXT = r"not valid \S+ text.*--config.data.encoding"


def read(file, content, encoding=""):
    file.write_bytes(content)
    return lines.read_text(file, encoding)


@pytest.mark.parametrize("named", ["", "big5"])
@pytest.mark.parametrize("encoding", ["utf-8", *WIDE_ENCODINGS])
def test_a_byte_order_mark_decides_the_encoding(tmp_path, encoding, named):
    content = f"\ufeff{TEXT}".encode(encoding)
    assert read(tmp_path / "a.txt", content, named) == TEXT
    assert read(tmp_path / "joined.txt.gz", gzip.compress(content * 2), named) == TEXT * 2


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("gb18030", "语言模型"), ("big5", "語言模型"), ("windows-1252", "café “x”")],
)
def test_a_legacy_encoding_must_be_named(tmp_path, encoding, text):
    content = f"plain\n{text}\n".encode(encoding)
    assert read(tmp_path / "a.txt", content, encoding) == f"plain\n{text}\n"
    with pytest.raises(InputError, match=f"a.txt, line 2: {NOT_TEXT}"):
        read(tmp_path / "a.txt", content)


@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
@pytest.mark.parametrize("text", [TEXT, "Plain English", "不好\n"])  # Two are also valid UTF-8.
def test_a_wide_encoding_with_no_mark_must_be_named(tmp_path, encoding, text):
    assert read(tmp_path / "a.txt", text.encode(encoding), encoding) == text
    for wrong in ("", "windows-1252", encoding[:6]):
        with pytest.raises(InputError, match=f"{NOT_TEXT}.*utf-16-le"):
            read(tmp_path / "a.txt", text.encode(encoding), wrong)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("invalid", ["\ud83d", "\ude00"])
def test_half_an_emoji_or_a_nul_is_refused_with_its_line(tmp_path, encoding, invalid):
    content = ("one\n" * 5000 + f"a {invalid} b\n").encode(encoding, "surrogatepass")
    with pytest.raises(InputError, match="line 5001: .*remove the invalid bytes or NUL"):
        read(tmp_path / "a.txt", content)


@pytest.mark.parametrize("encoding", ["ansi-1", "hex"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(InputError, match=f"no text encoding called '{encoding}'"):
        read(tmp_path / "a.txt", b"Text", encoding)


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zstd", "GZ"])
def test_every_member_of_a_compressed_file_is_read(tmp_path, suffix):
    member = COMPRESSORS[suffix.lower()[:3]](TEXT.encode())
    assert read(tmp_path / f"a.txt.{suffix}", member * 3) == TEXT * 3
    assert list(Corpus(str(tmp_path))) == [(TEXT * 3).strip()]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_or_misnamed_compressed_file_is_refused(tmp_path, suffix):
    member = COMPRESSORS[suffix](TEXT.encode())
    for content in (member[:-9], member + member[:-9], b"", TEXT.encode()):
        with pytest.raises(InputError, match=f"a.{suffix} cannot be decompressed.*its suffix"):
            read(tmp_path / f"a.{suffix}", content)
    with pytest.raises(InputError, match=f"{NOT_TEXT}.*compressed file needs its suffix"):
        read(tmp_path / "a.txt", member)


def test_zstd_with_a_long_window_must_be_decompressed_first(tmp_path):
    options = {lines.zstd.CompressionParameter.window_log: 28}  # Decoders stop at 27 by default.
    with lines.zstd.open(tmp_path / "a.txt.zst", "wt", options=options) as file:
        file.write("Some text.")
        file.flush()
    with pytest.raises(InputError, match="too much memory.*decompress it first"):
        lines.read_text(tmp_path / "a.txt.zst")


def test_an_archive_is_refused(tmp_path):
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", TEXT)
    for name in ("a.tar.gz", "a.zip"):
        with pytest.raises(InputError, match=f"{name}, line 1: .*Unpack an archive"):
            list(Corpus(str(tmp_path / name)))


def test_stdin_is_decoded_and_not_decompressed(tmp_path, monkeypatch):
    def piped(content):
        (tmp_path / "piped").write_bytes(content)
        with open(tmp_path / "piped") as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return lines.read_text(lines.STDIN)

    assert piped(TEXT.encode("utf-16")) == TEXT
    with pytest.raises(InputError, match="compressed file needs its suffix"):
        piped(gzip.compress(TEXT.encode()))


def test_a_bucket_is_read_like_a_disk(bucket, monkeypatch):
    monkeypatch.setattr(spans, "SMALLEST_ITEM", 100)
    bucket.put("text/a.txt", f"{TEXT}\n".encode() * 10)
    for suffix, compress in COMPRESSORS.items():
        bucket.put(f"text/[b].txt.{suffix}", compress(TEXT.encode("utf-16")))
        bucket.put(f"short.{suffix}", compress(TEXT.encode())[:-9])
        with pytest.raises(InputError, match="cannot be decompressed"):
            lines.read_text(f"gs://bucket/short.{suffix}")
    corpus = Corpus("gs://bucket/text")
    items = spans.work_items(corpus)
    assert any(span.part for item in items for span in item)
    assert [text for item in items for text in corpus.read(item)] == [TEXT.strip()] * 14
    with pytest.raises(InputError, match="does not exist"):
        lines.read_text("gs://bucket/missing.txt")


def test_a_stray_nul_in_a_crawl_does_not_stop_the_reading(tmp_path):
    (tmp_path / "crawl.txt").write_bytes(b"one\n" * 20 + b"t\0wo\n")
    assert lines.read_text(tmp_path / "crawl.txt") == "one\n" * 20 + "t\0wo\n"
