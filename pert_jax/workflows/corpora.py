"""Gets from `data.source` to packed rows, doing only the work that has not been done."""

from pert_jax import locks, storage
from pert_jax.data import preparation, store
from pert_jax.data.rows import Rows, open_rows
from pert_jax.data.store import Store
from pert_jax.errors import InputError
from pert_jax.settings import CorpusSettings, PretrainSettings
from pert_jax.text.tokenizer import Tokenizer
from pert_jax.text.tokenizer_files import load_tokenizer


def open_corpus(
    settings: CorpusSettings, tokenizer: Tokenizer | None, folder: storage.Path
) -> tuple[Store, dict[str, Rows]]:
    """The source if it is a prepared folder, which is then only read; else a store in `folder`."""
    if not store.is_store(settings.source):
        corpus = preparation.prepare(settings, tokenizer, folder)
        return corpus, open_rows(corpus, settings.seq_len, folder)
    return open_prepared(settings, tokenizer, folder)


def open_prepared(
    settings: CorpusSettings, tokenizer: Tokenizer | None, folder: storage.Path
) -> tuple[Store, dict[str, Rows]]:
    """The same without reading raw text, for when `open_corpus` has run on another host."""
    corpus = Store.open(
        storage.path(settings.source) if store.is_store(settings.source) else folder
    )
    if tokenizer and tokenizer.fingerprint != corpus.tokenizer().fingerprint:
        raise InputError(
            f"{settings.source} was prepared with another tokenizer (fingerprint "
            f"{corpus.tokenizer().fingerprint}, not {tokenizer.fingerprint}). Prepare it again "
            "with this one, or leave data.tokenizer and init_from out."
        )
    return corpus, open_rows(corpus, settings.seq_len, folder.with_name(f"{folder.name}-packed"))


def prepare_ahead(settings: PretrainSettings, out: storage.Path) -> str:
    """Prepares into `out`, and returns a summary."""
    data = settings.data
    if not data.source:
        raise InputError("Name the corpus with --config.data.source=PATH.")
    if store.is_store(data.source):
        raise InputError(f"{data.source} is prepared already. Give it to `train` as data.source.")
    name = data.tokenizer or settings.init_from
    tokenizer = load_tokenizer(name, data.lowercase) if name else None
    with locks.exclusive(out):
        return summary(*open_corpus(data, tokenizer, out))


def summary(corpus: Store, rows: dict[str, Rows]) -> str:
    train = rows["train"]
    packed = f"{len(train):,} training rows of {train.seq_len} tokens, {train.padding:.1%} padding"
    return f"{corpus.summary()}.\n{packed}."
