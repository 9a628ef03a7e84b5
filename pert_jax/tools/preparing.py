"""Prepares a corpus ahead of a run, with the tokenizer and the lengths that the run would use."""

from pert_jax.data import store
from pert_jax.data.corpus import PackedCorpus, open_corpus
from pert_jax.data.workers import Workers
from pert_jax.errors import InputError
from pert_jax.objectives.built_in import objective_of
from pert_jax.pretrain import curriculum
from pert_jax.runtime import locks, storage
from pert_jax.settings.pretraining import PROBE_SOURCE, PretrainSettings
from pert_jax.tokenization.tokenizer_files import for_training, is_published, load_tokenizer


def prepare_ahead(settings: PretrainSettings, out: storage.Path, workers: Workers) -> PackedCorpus:
    data, lengths = settings.data, curriculum(settings, objective_of(settings)).lengths
    if data.mixture or data.eval:
        raise InputError(
            "Prepare one corpus at a time, as data.source. Give each later one the first one's "
            "folder as data.tokenizer, and then name the folders in data.mixture or data.eval."
        )
    if data.source in ("", PROBE_SOURCE):
        raise InputError("Name the corpus with --config.data.source=PATH.")
    if store.is_store(data.source):
        raise InputError(f"{data.source} is prepared already. Give it to `train` as data.source.")
    start = "" if settings.model.transfer_vocabulary else settings.init_from
    name = data.tokenizer or settings.teacher or start
    tokenizer = load_tokenizer(name, data.lowercase) if name else None
    if tokenizer and is_published(name):
        tokenizer = for_training(tokenizer, data.lowercase)
    with locks.exclusive(out):
        return open_corpus(data, lengths, tokenizer, out, workers=workers)
