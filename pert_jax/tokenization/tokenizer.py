"""One tokenizer type for WordPiece, SentencePiece and byte-level BPE.

Each is held as a `tokenizers` pipeline, which is also what transformers runs. So preparation,
fine-tuning and an export give the same ids by construction.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import tokenizers

from pert_jax.errors import InputError
from pert_jax.reading.lines import well_formed
from pert_jax.runtime import storage

PAD, UNK, CLS, SEP, MASK = SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ROLES = ("pad", "unk", "cls", "sep", "mask")
_USUAL_NAMES = SPECIAL_TOKENS, ("<pad>", "<unk>", "<s>", "</s>", "<mask>")
FOLDER = "tokenizer"  # A run, a prepared corpus and an Orbax export each have one.
PIPELINE_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "sentencepiece.model"


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A text's tokens, without the special ones around them."""

    ids: np.ndarray  # [tokens] int32
    offsets: np.ndarray  # [tokens, 2] int32: each token's start and end in the text


@dataclasses.dataclass(frozen=True)
class Frame:
    """The special tokens of `[CLS] A [SEP] B [SEP]`, or of `<s> A </s></s> B </s>`."""

    cls_id: int
    sep_id: int
    separators: int  # This many stand between A and B.
    second_type: int  # B and the token that ends it have this token type.

    @classmethod
    def of(cls, pipeline: tokenizers.Tokenizer) -> "Frame | None":
        """Returns what the pipeline's own post-processor adds, if it has this form."""
        pair = pipeline.encode("a", "a")
        text = np.array(pipeline.encode("a", add_special_tokens=False).ids, np.int32)
        separators = len(pair.ids) - 2 * len(text) - 2
        if separators < 1:
            return None
        frame = cls(pair.ids[0], pair.ids[-1], separators, pair.type_ids[-1])
        return frame if frame(text, text)[0].tolist() == pair.ids else None

    def __call__(
        self, first: np.ndarray, second: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and the token types of a text or a pair."""
        length = len(first) + (0 if second is None else len(second))
        ids = np.full(length + self.added(second is not None), self.sep_id, np.int32)
        types = np.zeros(len(ids), np.int32)
        ids[0], ids[1 : 1 + len(first)] = self.cls_id, first
        if second is not None:
            start = self.second_start(len(first))
            ids[start:-1], types[start:] = second, self.second_type
        return ids, types

    def added(self, is_pair: bool = False) -> int:
        """Counts the special tokens."""
        return 2 + self.separators * is_pair

    def second_start(self, first_length: int) -> int:
        """Returns the position of the second text's first token."""
        return 1 + first_length + self.separators

    def post_processor(self, cls_token: str, sep_token: str) -> tokenizers.processors.PostProcessor:
        second = [f"$B:{self.second_type}", f"{sep_token}:{self.second_type}"]
        return tokenizers.processors.TemplateProcessing(
            single=[cls_token, "$A", sep_token],
            pair=[cls_token, "$A", *[sep_token] * self.separators, *second],
            special_tokens=[(cls_token, self.cls_id), (sep_token, self.sep_id)],
        )


def encode_with_offsets(
    pipeline: tokenizers.Tokenizer, texts: Sequence[str]
) -> Iterator[tuple[tokenizers.Encoding, int]]:
    """Yields each text's encoding, and the number to add to its offsets.

    A precompiled normaliser shifts every offset of a text whose first characters it drops. So
    those characters are cut off first.
    """
    normalizer, skips = pipeline.normalizer, []
    for text in texts:
        skip = 0
        while normalizer and skip < len(text) and not normalizer.normalize_str(text[skip]):
            skip += 1
        skips.append(skip)
    rests = [text[skip:] for text, skip in zip(texts, skips, strict=True)]
    return zip(pipeline.encode_batch(rests, add_special_tokens=False), skips, strict=True)


def _special_tokens(vocabulary: Mapping[str, int], given: Mapping[str, str]) -> dict[str, str]:
    """Returns the special tokens by role. Only the mask may be missing."""
    usual = next((each for each in _USUAL_NAMES if each[2] in vocabulary), SPECIAL_TOKENS)
    names = dict(zip(_ROLES, usual, strict=True))
    names |= {role: given[role] for role in _ROLES if given.get(role) in vocabulary}
    if missing := [names[role] for role in _ROLES[:4] if names[role] not in vocabulary]:
        raise InputError(
            f"The vocabulary has no {', '.join(missing)}. Use an encoder's tokenizer, a BERT "
            "vocabulary with one token per line, or a SentencePiece model."
        )
    return {role: token for role, token in names.items() if token in vocabulary}


def _is_byte_level(pipeline: tokenizers.Tokenizer) -> bool:
    """Such a pipeline writes the byte 0 as "Ā", however its steps are nested."""
    parts = pipeline.pre_tokenizer.pre_tokenize_str("\0") if pipeline.pre_tokenizer else []
    return any("Ā" in part for part, _ in parts)


class Tokenizer:
    """Turns text into ids. `size`, `frame` and the special ids (`mask_id`, ...) describe it."""

    def __init__(
        self,
        pipeline: tokenizers.Tokenizer,
        sentencepiece_model: bytes = b"",
        entries: Sequence[str] = (),
        names: Mapping[str, str] | None = None,
    ) -> None:
        """`entries` are the lines of its vocab.txt, where a repeated one has only its last id.

        `names` are its special tokens by role, such as "cls", where they are not the usual ones.
        """
        self.entries, self.pipeline = entries, pipeline
        self._sentencepiece_model = sentencepiece_model
        vocabulary = pipeline.get_vocab()
        self.names = _special_tokens(vocabulary, names or {})
        self.pad_id, self.unk_id, self.cls_id, self.sep_id = (
            vocabulary[self.names[role]] for role in _ROLES[:4]
        )
        self.mask_id: int | None = vocabulary[self.names["mask"]] if "mask" in self.names else None
        self.special_ids = [vocabulary[token] for token in self.names.values()]
        self.size: int = max(vocabulary.values()) + 1
        self.is_byte_level = _is_byte_level(pipeline)
        pipeline.no_padding()
        pipeline.no_truncation()
        # Adding one again would forget that `<mask>` takes in the space before it.
        known = {x.content for x in pipeline.get_added_tokens_decoder().values() if x.special}
        pipeline.add_special_tokens([x for x in self.names.values() if x not in known])

        is_bert = self.names["cls"] == CLS
        usual = Frame(self.cls_id, self.sep_id, 1 if is_bert else 2, int(is_bert))
        own = Frame.of(pipeline)
        self.frame = (
            own if own and (own.cls_id, own.sep_id) == (self.cls_id, self.sep_id) else usual
        )
        processor = self.frame.post_processor(self.names["cls"], self.names["sep"])
        if self.is_byte_level:  # A token's offsets leave out the space that it starts with.
            trimming = tokenizers.processors.ByteLevel(
                add_prefix_space=self.encode("a") == self.encode(" a"), trim_offsets=True
            )
            processor = tokenizers.processors.Sequence([trimming, processor])
        pipeline.post_processor = processor

    def encode(self, text: str, pair: str | None = None) -> list[int]:
        """Adds the special tokens, as in `[CLS] text [SEP]` or `[CLS] text [SEP] pair [SEP]`."""
        return self.encode_with_types(text, pair)[0].tolist()

    def encode_with_types(
        self, text: str, pair: str | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        encoding = self.pipeline.encode(well_formed(text), pair and well_formed(pair))
        return np.array(encoding.ids, np.int32), np.array(encoding.type_ids, np.int32)

    def tokenize(self, texts: Sequence[str]) -> list[Tokens]:
        encodings = encode_with_offsets(self.pipeline, [well_formed(text) for text in texts])
        return [
            Tokens(np.array(e.ids, np.int32), np.array(e.offsets, np.int32).reshape(-1, 2) + skip)
            for e, skip in encodings
        ]

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Returns each id's entry in the vocabulary."""
        return [self.pipeline.id_to_token(int(token)) or self.names["unk"] for token in ids]

    @property
    def is_wordpiece(self) -> bool:
        return isinstance(self.pipeline.model, tokenizers.models.WordPiece)

    @property
    def is_robertas(self) -> bool:
        """Says whether RobertaTokenizer, which keeps only pieces and merges, gives these ids."""
        splitter, model = self.pipeline.pre_tokenizer, self.pipeline.model
        return (
            isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
            and splitter.use_regex
            and isinstance(model, tokenizers.models.BPE)
            and not (model.ignore_merges or model.continuing_subword_prefix)
            and not model.end_of_word_suffix
            and self.pipeline.normalizer is None
            and (self.frame.separators, self.frame.second_type) == (2, 0)
            and self.mask_id is not None
        )

    @property
    def kind(self) -> str:
        if self.is_byte_level:
            return "byte-level BPE"
        return "WordPiece" if self.is_wordpiece else "SentencePiece"

    @property
    def description(self) -> str:
        return f"{self.kind}, {self.size:,} pieces, {'lower-cased' if self.lowercases else 'cased'}"

    @property
    def lowercases(self) -> bool:
        normalizer = self.pipeline.normalizer
        return normalizer is not None and normalizer.normalize_str("A") == "a"

    @functools.cached_property
    def fingerprint(self) -> str:
        """It is equal for tokenizers that give the same ids, whichever files they came from."""
        splitter = self.pipeline.pre_tokenizer
        # A sample is split, since the same splitter can be configured in several ways.
        sample = "It's 2,048 camelCase snake_case x86-64 (ok)... 中文字 naïve!"
        words = [word for word, _ in splitter.pre_tokenize_str(sample)] if splitter else []
        parts = json.dumps([self.vocabulary_fingerprint, words])
        return hashlib.sha256(parts.encode()).hexdigest()[:16]

    @functools.cached_property
    def vocabulary_fingerprint(self) -> str:
        """It leaves out the pre-tokenizer. The stored formats hold this one."""
        layout = json.loads(self.pipeline.to_str())
        normalizer = layout["normalizer"] or {}
        if normalizer.get("type") == "BertNormalizer" and normalizer["strip_accents"] is None:
            normalizer["strip_accents"] = normalizer["lowercase"]
        parts = [
            sorted(self.pipeline.get_vocab().items()),
            normalizer,
            layout["model"].get("merges"),
            # A score's last digit does not survive a round trip through JSON.
            [round(score, 3) for _, score in layout["model"]["vocab"]]
            if layout["model"]["type"] == "Unigram"
            else None,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def save(
        self, folder: storage.Path, max_length: int | None = None, has_types: bool = True
    ) -> None:
        """Writes the files that `AutoTokenizer` reads."""
        config: dict[str, object] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
            **{f"{role}_token": token for role, token in self.names.items()},
        }
        if max_length:
            config["model_max_length"] = max_length
        normalizer = self.pipeline.normalizer
        if self.is_wordpiece and isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
            config["tokenizer_class"] = "BertTokenizer"
            if self.frame.separators == 2:  # Each class puts its own frame around a pair.
                config["tokenizer_class"] = "MPNetTokenizer"
                config |= {"bos_token": self.names["cls"], "eos_token": self.names["sep"]}
            config["do_lower_case"] = normalizer.lowercase
            config["strip_accents"] = normalizer.strip_accents
            config["tokenize_chinese_chars"] = normalizer.handle_chinese_chars
            count = max(self.pipeline.get_vocab(with_added_tokens=False).values()) + 1
            entries = self.entries if len(self.entries) == count else self.pieces(range(count))
            storage.write_text(folder / "vocab.txt", "".join(f"{entry}\n" for entry in entries))
        elif self.is_robertas:  # The general class would ignore a caller's `add_prefix_space`.
            config["tokenizer_class"] = "RobertaTokenizer"
            config["add_prefix_space"] = self.pipeline.pre_tokenizer.add_prefix_space
            config |= {"bos_token": self.names["cls"], "eos_token": self.names["sep"]}
        if self._sentencepiece_model:
            storage.write_bytes(folder / SENTENCEPIECE_FILE, self._sentencepiece_model)
        storage.write_json(folder / "tokenizer_config.json", config)
        storage.write_text(folder / PIPELINE_FILE, self.pipeline.to_str())
