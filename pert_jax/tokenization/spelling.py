"""What each token spells. In a byte-level vocabulary that may be part of a character."""

import dataclasses
import functools
import re

import numpy as np
import regex

from pert_jax.tokenization import boundaries
from pert_jax.tokenization.tokenizer import Tokenizer

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(x): x for x in _PRINTABLE} | {chr(256 + n): x for n, x in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece spells unknown text so.
_SPACED_LETTER = regex.compile(r"(?V1)[[\p{L}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}]]")


@dataclasses.dataclass(frozen=True)
class TokenKinds:
    """Each is [vocabulary] bool, or None if the vocabulary has no such token."""

    continues_character: np.ndarray | None  # It starts inside a character.
    lacks_space: np.ndarray | None  # It starts with a letter, where a new line gets no space.


@functools.lru_cache(4)
def token_kinds(tokenizer: Tokenizer) -> TokenKinds:
    if not tokenizer.is_byte_level and tokenizer.pipeline.token_to_id("<0x80>") is None:
        return TokenKinds(None, None)
    every = [_bytes_of(piece, tokenizer) for piece in tokenizer.pieces(range(tokenizer.size))]
    continues = np.array([_continues_character(each) for each in every])
    if not omits_first_space(tokenizer):
        return TokenKinds(continues, None)
    letters = [starts_spaced_word(each.decode(errors="replace")) for each in every]
    return TokenKinds(continues, np.array(letters))


def omits_first_space(tokenizer: Tokenizer) -> bool:
    """Says whether a word has other ids at the start of a text than after a space."""
    return tokenizer.is_byte_level and tokenizer.encode("a") != tokenizer.encode(" a")


def starts_spaced_word(text: str) -> bool:
    """Says whether it starts with a letter or digit of a script that has spaces between words."""
    return bool(_SPACED_LETTER.match(text))


def spell(ids: np.ndarray, tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Returns (the space before it, its text) per token. A character goes with its first byte."""
    spelt: list[tuple[str, str]] = []
    follows_special = False
    for token, piece in zip(ids, _whole_characters(ids, tokenizer), strict=True):
        is_special = token in (tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id)
        if tokenizer.is_wordpiece:
            text = piece.removeprefix("##") or piece
            before = spelt[-1][1] if spelt else ""
            is_spaced = text == piece and " " in boundaries.join_words([before, text])[0]
        else:
            text, is_spaced = piece.lstrip(" "), piece.startswith(" ")
        has_space = spelt and (is_spaced or is_special or follows_special)
        # A corpus must not be able to send the terminal commands.
        spelt.append((" " if has_space else "", "".join(filter(str.isprintable, text))))
        follows_special = is_special
    return spelt


def _whole_characters(ids: np.ndarray, tokenizer: Tokenizer) -> list[str]:
    parts: list[bytes] = []
    owner = 0
    for piece in tokenizer.pieces(ids):
        content = _bytes_of(piece, tokenizer)
        if parts and _continues_character(content):
            parts[owner] += content
            parts.append(b"")
        else:
            owner = len(parts)
            parts.append(content)
    return [each.decode(errors="replace") for each in parts]


def piece_bytes(piece: str, tokenizer: Tokenizer) -> bytes:
    """Spells a piece with the space that starts a word, so that vocabularies can be compared."""
    if not tokenizer.is_wordpiece:
        return _bytes_of(piece, tokenizer)
    return (" " * starts_spaced_word(piece) + (piece.removeprefix("##") or piece)).encode()


def piece_kind(piece: str, tokenizer: Tokenizer) -> tuple[bool, ...]:
    """It is equal for pieces that can replace each other and leave words and characters whole."""
    content = piece_bytes(piece, tokenizer)
    is_partial = content.decode(errors="ignore").encode() != content
    is_joined = tokenizer.is_wordpiece and piece.startswith("##")
    return content.startswith(b" "), is_joined, is_partial, _continues_character(content)


def _bytes_of(piece: str, tokenizer: Tokenizer) -> bytes:
    if tokenizer.is_byte_level:
        is_coded = all(character in _BYTE_OF for character in piece)  # An added token need not be.
        return bytes(map(_BYTE_OF.__getitem__, piece)) if is_coded else piece.encode()
    if fallback := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace("▁", " ").encode()


def _continues_character(content: bytes) -> bool:
    return bool(content) and content[0] & 0xC0 == 0x80
