"""Small random models of every family, saved by transformers as a publisher would save them."""

import functools
import json

import sentencepiece
import tokenizers
import torch
import transformers
from toy_runs import corpus_text, write_vocabulary

FAMILIES = ("bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "mpnet", "electra")
TEXTS = [
    "The old cat sees my house.",
    ("A dog  follows\nyour river.", "我喜欢吃苹果。"),
    "café 😀 𠮷 今天用iPhone13拍照",
]
_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3}
_OPTIONS = {
    "bert": {"intermediate_size": 48},
    "roberta": {"intermediate_size": 48, "max_position_embeddings": 514, "type_vocab_size": 1},
    "distilbert": {"hidden_dim": 48},
    "mpnet": {"intermediate_size": 48, "max_position_embeddings": 514},
    "electra": {"intermediate_size": 48, "embedding_size": 24},
    "modernbert": {"intermediate_size": 48, "local_attention": 8, "classifier_pooling": "mean"},
}
_OPTIONS["xlm-roberta"] = _OPTIONS["roberta"]
_ROBERTAS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


@functools.cache
def _byte_level_model(specials):
    """So few merges that most Chinese characters take several tokens, and some tokens span two."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([corpus_text(200)], 400, 2, False, list(specials))
    return json.loads(trained.to_str())["model"]


def publish_tokenizer(folder, family):
    folder.mkdir(parents=True, exist_ok=True)
    if family == "roberta":
        model = _byte_level_model(tuple(_ROBERTAS))
        tokenizer = transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])))
    elif family == "modernbert":
        names = {f"{x}_token": f"[{x.upper()}]" for x in ("unk", "cls", "sep", "pad", "mask")}
        model = _byte_level_model(tuple(names.values()))
        pipeline = tokenizers.Tokenizer(
            tokenizers.models.BPE(model["vocab"], list(map(tuple, model["merges"])))
        )
        pipeline.normalizer = tokenizers.normalizers.NFC()
        pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.decoder = tokenizers.decoders.ByteLevel()
        pipeline.add_tokens(["  "])
        pipeline.add_special_tokens([tokenizers.AddedToken("[MASK]", lstrip=True)])
        pipeline.post_processor = tokenizers.processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [("[CLS]", 1), ("[SEP]", 2)]
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=pipeline, model_input_names=["input_ids", "attention_mask"], **names
        )
    elif family == "xlm-roberta":
        lines, prefix = iter(corpus_text(200).split("\n")), str(folder / "pieces")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_prefix=prefix, vocab_size=80, minloglevel=2
        )
        trained = sentencepiece.SentencePieceProcessor(f"{prefix}.model")
        pieces = [(trained.id_to_piece(n), trained.get_score(n)) for n in range(3, 80)]
        tokenizer = transformers.XLMRobertaTokenizer([(x, 0.0) for x in _ROBERTAS] + pieces)
    else:
        prefix = {"distilbert": "DistilBert", "mpnet": "MPNet"}.get(family, "Bert")
        kind = getattr(transformers, f"{prefix}Tokenizer")
        entries = write_vocabulary(folder / "vocab.txt").read_text(encoding="utf-8").split()
        if family == "mpnet":
            entries = [*_ROBERTAS, *entries]
            (folder / "vocab.txt").write_text("\n".join(entries) + "\n", encoding="utf-8")
        tokenizer = kind({entry: number for number, entry in enumerate(entries)})
    tokenizer.save_pretrained(folder)
    return tokenizer


def publish(folder, family, head="ForMaskedLM", **options):
    """Every weight is random, norms and biases too, so that no mix-up goes unseen."""
    tokenizer = publish_tokenizer(folder, family)
    ids = {"pad_token_id": tokenizer.pad_token_id, "vocab_size": len(tokenizer)}
    if family == "modernbert":
        ids |= {f"{x}_token_id": 1 for x in ("bos", "cls")}
        ids |= {f"{x}_token_id": 2 for x in ("eos", "sep")}
    config = transformers.AutoConfig.for_model(family, **_SIZES | _OPTIONS[family] | ids | options)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = "norm" in name.lower() and name.endswith("weight")
            weight.copy_(is_gain + 0.2 * torch.randn(weight.shape, generator=generator))
    model.save_pretrained(folder)
    return folder


def add_pooling(folder):
    """Makes an encoder a sentence-transformers model."""
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in (("Transformer", ""), ("Pooling", "pool"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "pool").mkdir()
    (folder / "pool/config.json").write_text('{"pooling_mode": "mean", "embedding_dimension": 32}')
    return folder


def edit_config(folder, **changes):
    """A value of None removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def pytorch_outputs(folder, text, head=""):
    """The ids of a text or a pair, and the model's outputs for them."""
    parts = [text] if isinstance(text, str) else text
    tokenizer, model = _loaded(str(folder), head)
    inputs = tokenizer(*parts, return_tensors="pt")
    with torch.no_grad():
        return inputs.input_ids[0].tolist(), model(**inputs)


@functools.lru_cache(1)
def _loaded(folder, head):
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder), model
