"""Trains SentencePiece models, and converts any to the pipeline that transformers can run."""

import collections
import io
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, cast

import regex
import sentencepiece
import tokenizers
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers

from pert_jax.errors import InputError
from pert_jax.runtime.console import say
from pert_jax.tokenization.tokenizer import CLS, MASK, PAD, SEP, SPECIAL_TOKENS, UNK, Tokenizer

_PROTO = cast(Any, sentencepiece_model_pb2).ModelProto
_PIECE = _PROTO.SentencePiece
_HAN = regex.compile(r"\p{Han}")
# A Han character or a punctuation mark is never merged with its neighbour, so that an answer or
# an entity can start and end at any of them. A mark may keep the space before it.
_ISOLATED = regex.compile(r"(\p{Han}| ?\p{P})")
_LONGEST_SENTENCE = 512  # The trainer skips long lines, and slows on repetitive ones.
_COVERAGE = 0.9999
_TRAINER_THREADS = 8  # It is fixed, because the scores depend on it.
# SentencePiece's nmt rules delete the first of these, and read the second as spaces.
_NMT_DELETED = r"[\x00-\x08\x0b\x0e-\x1f\x7f\u008f\u009f]"
_NMT_SPACES = r"[\u200b\u200c\u200e\u200f\u2581\ufeff\ufffd]"
# NFKC would make these ASCII. A model that is trained on Chinese keeps them, by a rule of its own.
_FULL_WIDTH, _KEEPS_WIDTH = "，！？：；（）…～", "wide_"
_FEWEST_FULL_WIDTH = 0.001  # As a share of the characters
_STAND_INS = "".join(map(chr, range(0xFDD0, 0xFDD0 + len(_FULL_WIDTH))))  # No text may use these.
_PRIVATE_FIELDS = (
    *("input", "model_prefix", "seed_sentencepieces_file"),
    *("normalization_rule_tsv", "self_test_data"),
)


def train(texts: Sequence[str], vocab_size: int, lowercase: bool = False) -> Tokenizer:
    """Trains a unigram model with NFKC normalisation on `texts`, which should be a sample."""
    rule = "nmt_nfkc_cf" if lowercase else "nmt_nfkc"
    marks = sum(text.count(mark) for text in texts for mark in _FULL_WIDTH[:-2])
    if marks > _FEWEST_FULL_WIDTH * sum(map(len, texts)):
        rule = _KEEPS_WIDTH + rule
    normalizer = _named_normalizer(rule)
    sentences = [normalizer.normalize_str(piece) for piece in _short_pieces(texts)]
    sentences = list(dict.fromkeys(sentence for sentence in sentences if sentence.strip()))
    if not sentences:
        raise InputError("There is no text to train a tokenizer on. Check the corpus.")
    # Every character needs an entry, and Chinese has thousands: leave room for some words too.
    characters = _characters_needed(sentences)
    spare = 8 + 2 * len(_FULL_WIDTH) * rule.startswith(_KEEPS_WIDTH)
    size = max(vocab_size, characters + characters // 8 + len(SPECIAL_TOKENS) + spare)
    # The trainer's own pretokenization_delimiter loses whole words, so it is given the parts.
    spaced = (" " + " ".join(sentence.split()) for sentence in sentences)
    parts = collections.Counter(part for each in spaced for part in _ISOLATED.split(each) if part)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{part}\t{count}" for part, count in parts.items()),
        input_format="tsv",
        model_writer=model,
        model_type="unigram",
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=_COVERAGE,
        **_trainer_rule(rule),
        max_sentence_length=1 << 20,
        pad_id=0,
        unk_id=1,
        bos_id=2,
        eos_id=3,
        pad_piece=PAD,
        unk_piece=UNK,
        bos_piece=CLS,
        eos_piece=SEP,
        control_symbols=[MASK],
        num_threads=_TRAINER_THREADS,
        minloglevel=2,
    )
    proto = _PROTO.FromString(model.getvalue())
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = True
    proto.normalizer_spec.name = rule
    tokenizer = convert(proto.SerializeToString(), "the trained model")
    if tokenizer.size != vocab_size:
        reason = "is too small" if tokenizer.size < vocab_size else "has too many characters"
        say(
            f"The corpus {reason} for {vocab_size:,} pieces: the vocabulary has {tokenizer.size:,}."
        )
    return tokenizer


def _trainer_rule(rule: str) -> dict[str, Any]:
    """Returns the trainer's options for normalising. It must leave the spaces as they are."""
    if not rule.startswith(_KEEPS_WIDTH):
        spaces = dict.fromkeys(("add_dummy_prefix", "remove_extra_whitespaces"), False)
        return {"normalization_rule_name": rule, **spaces}
    sentencepiece.set_min_log_level(2)
    usual = sentencepiece.SentencePieceNormalizer(rule_name=rule.removeprefix(_KEEPS_WIDTH))
    changes = [pair for pair in usual.decompile() if pair[0] not in _FULL_WIDTH]
    own = sentencepiece.SentencePieceNormalizer(norm_map=changes, escape_whitespaces=True)
    # Both forms get a piece, since a mark that the sample lacks would now be [UNK].
    both = _FULL_WIDTH + unicodedata.normalize("NFKC", _FULL_WIDTH)
    return {"normalizer": own, "required_chars": "".join(dict.fromkeys(both))}


def parse(model: bytes, name: str) -> Any:
    """Drops the paths and the sample lines that the trainer stores, which exports would show."""
    proto = _PROTO()
    try:
        proto.ParseFromString(model)
    except DecodeError:
        proto.Clear()
    if not proto.pieces:
        raise InputError(
            f"{name} is not a SentencePiece model. A WordPiece vocabulary's name must end in .txt."
        )
    # Each version of the library knows some of these fields, and keeps the rest as unknown ones.
    for part in (proto, proto.trainer_spec, proto.normalizer_spec, proto.denormalizer_spec):
        for field, _ in part.ListFields():
            if field.name in _PRIVATE_FIELDS:
                part.ClearField(field.name)
    proto.DiscardUnknownFields()
    return proto


def convert(model: bytes, name: str) -> Tokenizer:
    """Keeps every id. Special tokens that the model lacks are appended."""
    proto = parse(model, name)
    spec = proto.trainer_spec
    if spec.treat_whitespace_as_suffix or not spec.split_by_whitespace:
        raise InputError(
            f"{name} has pieces that end in a space or span one, which transformers cannot "
            "reproduce. Train it with SentencePiece's default whitespace settings."
        )
    entries = [UNK if piece.type == _PIECE.UNKNOWN else piece.piece for piece in proto.pieces]
    pipeline = tokenizers.Tokenizer(_model(proto, entries, name))
    pipeline.add_special_tokens(list(SPECIAL_TOKENS))
    if spec.model_type == spec.BPE:  # No chain of merges leads to a user's symbol.
        symbols = (piece.piece for piece in proto.pieces if piece.type == _PIECE.USER_DEFINED)
        pipeline.add_tokens(
            [each for each in symbols if len(each) > 1 and each not in SPECIAL_TOKENS]
        )
    pipeline.normalizer, pipeline.pre_tokenizer = _normalizer(proto), _pre_tokenizer(proto)
    pipeline.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return Tokenizer(pipeline, proto.SerializeToString())


def _model(proto: Any, entries: list[str], name: str) -> models.Model:
    spec = proto.trainer_spec
    if spec.model_type == spec.UNIGRAM:
        # A score this low keeps text such as "<s>" from being read as the control piece.
        scores = [
            piece.score if piece.type in (_PIECE.NORMAL, _PIECE.USER_DEFINED) else -100.0
            for piece in proto.pieces
        ]
        pieces = list(zip(entries, scores, strict=True))
        return models.Unigram(pieces, entries.index(UNK), spec.byte_fallback)
    if spec.model_type == spec.BPE:
        ids = {entry: index for index, entry in enumerate(entries)}
        merges = [
            (piece.piece[:cut], piece.piece[cut:])
            for piece in proto.pieces
            if piece.type in (_PIECE.NORMAL, _PIECE.USER_DEFINED)
            for cut in range(1, len(piece.piece))
            if piece.piece[:cut] in ids and piece.piece[cut:] in ids
        ]
        return models.BPE(
            ids, merges, unk_token=UNK, fuse_unk=True, byte_fallback=spec.byte_fallback
        )
    raise InputError(f"{name} is a word or character model. Use a unigram or BPE one.")


def _normalizer(proto: Any) -> normalizers.Normalizer:
    spec = proto.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if spec.name.removeprefix(_KEEPS_WIDTH) in ("nmt_nfkc", "nmt_nfkc_cf", "nfkc", "nfkc_cf"):
        steps.append(_named_normalizer(spec.name))
    elif spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if not spec.add_dummy_prefix:  # Spaces then reach the model, so they are tidied here.
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(r"\s+"), " ")]
    return normalizers.Sequence(steps)


def _named_normalizer(rule: str) -> normalizers.Normalizer:
    # The model's precompiled table is not used, because `tokenizers` would drop accents with it.
    steps: list[normalizers.Normalizer] = []
    if "nmt" in rule:
        steps.append(normalizers.Replace(tokenizers.Regex(_NMT_DELETED), ""))
        steps.append(normalizers.Replace(tokenizers.Regex(_NMT_SPACES), " "))
    hidden = list(zip(_FULL_WIDTH, _STAND_INS, strict=True)) * rule.startswith(_KEEPS_WIDTH)
    steps += [normalizers.Replace(mark, stand_in) for mark, stand_in in hidden]
    steps.append(normalizers.NFKC())
    steps += [normalizers.Replace(stand_in, mark) for mark, stand_in in hidden]
    if rule.endswith("_cf"):
        steps.append(normalizers.Lowercase())
    return normalizers.Sequence(steps)


def _pre_tokenizer(proto: Any) -> pre_tokenizers.PreTokenizer:
    if proto.normalizer_spec.add_dummy_prefix:
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    else:
        steps = [pre_tokenizers.Metaspace(prepend_scheme="never")]
    if not any(len(piece.piece) > 1 and _HAN.search(piece.piece) for piece in proto.pieces):
        # Two unknown characters are then two [UNK], and can carry a tag each.
        steps.append(pre_tokenizers.Split(tokenizers.Regex(r"\p{Han}"), "isolated"))
    return pre_tokenizers.Sequence(steps)


def _short_pieces(texts: Sequence[str]) -> Iterator[str]:
    for text in texts:
        for line in text.split("\n"):
            start = 0
            while start < len(line):
                end = start + _LONGEST_SENTENCE
                if end < len(line):
                    end = line.rfind(" ", start, end) + 1 or end
                yield line[start:end]
                start = end


def _characters_needed(sentences: list[str]) -> int:
    """Counts the commonest characters that it takes to reach the coverage."""
    counts = sorted(collections.Counter("".join(sentences)).values())
    uncovered = (1 - _COVERAGE) * sum(counts)
    return sum(total > uncovered for total in itertools.accumulate(counts))
