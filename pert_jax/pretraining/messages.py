"""What a pretraining run tells the user before its first step and after its last."""

from collections.abc import Sequence

import numpy as np

from pert_jax.data.corpus import PackedCorpus
from pert_jax.data.phases import Phase
from pert_jax.runtime import storage
from pert_jax.runtime.console import say, table
from pert_jax.training import chance, rollbacks
from pert_jax.training.hooks import Evaluation
from pert_jax.training.mesh import padding_note
from pert_jax.training.run import Run
from pert_jax.training.step import Trainer

_MANY_EPOCHS = 4


def announce(
    trainer: Trainer, corpus: PackedCorpus, phases: Sequence[Phase], step: int = 0
) -> None:
    """A run that continues from a `step` lists only the phases that it has not finished."""
    say(trainer.description)
    left = {n: corpus.identified(x) for n, x in enumerate(phases, 1) if x.last_step > step}
    for number, phase in left.items():
        microbatches = trainer.accumulation_steps(phase.batch_size, phase.seq_len)
        epochs = phase.steps * phase.batch_size / len(corpus.sequences(phase, {}))
        say(
            (f"Phase {number}: {phase}" if len(phases) > 1 else str(phase))
            + (f", with {microbatches} accumulation steps" if microbatches > 1 else "")
            + f": {epochs:,.2f} epochs."
        )
    if note := padding_note(trainer.settings.batch_size, trainer.mesh.size):
        say(note)
    if len(corpus.sources) > 1 and left:
        by_source = np.sum([corpus.epochs(phase) for phase in left.values()], 0)
        for source, count in zip(corpus.sources, by_source, strict=True):
            say(f"{source.name} gets {count:,.2f} epochs.")
            if count > _MANY_EPOCHS:
                say(
                    f"Warning: {source.name} repeats more than {_MANY_EPOCHS} times, so the model "
                    "may memorise it. Watch its held-out loss, or lower its share."
                )
    if len(corpus.full_length) < phases[-1].batch_size:
        say("The corpus is smaller than one batch, so a batch repeats its sequences.")
    if not corpus.eval:
        say("No document could be held out, so evaluation reads training text.")


def conclude(
    run: Run,
    folder: storage.Path,
    evaluations: Sequence[Evaluation],
    gone_back: list[rollbacks.Rollback],
) -> None:
    samples, *others = (each.conclusion(run) for each in evaluations)
    rows = run.log.rows
    notes = [
        samples,
        f"The run is in {folder}. `pert-jax export` writes it for transformers.",
        chance.heads_at_chance(rows),
        _before_and_after(rows[0], rows[-1]) if rows and rows[0]["step"] == 0 else "",
        *others,
        rollbacks.summary(gone_back),
    ]
    for note in filter(None, notes):
        say(f"\n{note}")


def _before_and_after(first: dict[str, float], last: dict[str, float]) -> str:
    names = [x for x in first if x.count("/") == 1 and "chance" not in x and x in last]
    rows = [[name, f"{first[name]:.4f}", f"{last[name]:.4f}"] for name in names]
    return table([["", "before", "after"], *rows])
