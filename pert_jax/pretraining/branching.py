"""Runs that part ways: a branch of another run, and the ending that a lengthened run leaves."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pert_jax.data.corpus import CORPUS_FOLDER, PackedCorpus
from pert_jax.data.phases import Phase
from pert_jax.errors import InputError
from pert_jax.formats.run_folder import RunFolder
from pert_jax.runtime import run_layout, storage
from pert_jax.runtime.console import say
from pert_jax.runtime.run_layout import CONFIG_FILE, LATEST
from pert_jax.settings import keys
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.tokenization.tokenizer import FOLDER
from pert_jax.training import checkpoint_files, hosts, rollbacks
from pert_jax.training.metrics import MetricsLog, read_metrics
from pert_jax.training.schedule import Schedule

# These decide which weights and which optimiser state a checkpoint holds.
_INHERITED = (
    *("objective", "init_from", "perlm.predict", "data.vocab_size", "data.lowercase"),
    *("model.family", "model.layers", "model.hidden", "model.heads", "model.intermediate"),
    *("model.global_every", "model.transfer_vocabulary", "train.optimizer"),
    *("train.freeze_embeddings", "train.freeze_layers"),
)


def history_of(settings: PretrainSettings, home: RunFolder) -> RunFolder:
    """Returns the folder that holds the run's past: its own, or for a new branch its parent's."""
    if home.has_started:
        before = home.settings(PretrainSettings).branch_from if home.is_pretraining else ""
        if not _is_same_point(before, settings.branch_from):
            home.refuse(f"branch_from ({before!r}, now {settings.branch_from!r})")
    if home.has_started or not settings.branch_from:
        return home
    folder, step = run_layout.branch_point(settings.branch_from)
    parent = hosts.run_on_all_hosts(lambda: RunFolder(folder)).at(step)
    for name, _, change in keys.changed_keys(parent.settings(PretrainSettings), settings):
        if name in _INHERITED:
            raise InputError(
                f"A branch keeps its parent's model and optimiser, so it cannot have another "
                f"{change}. Give the parent's --config, or start from its weights with init_from."
            )
    return parent


def _is_same_point(before: str, now: str) -> bool:
    """A parent that is no longer in its old place may have moved to the new one."""
    (old, _, old_step), (new, _, new_step) = before.rpartition("@"), now.rpartition("@")
    is_other = old and storage.path(old) != storage.path(new) and storage.path(old).exists()
    return old_step == new_step and not is_other


def check_branch(
    settings: PretrainSettings, parent: RunFolder, corpus: PackedCorpus, phases: Sequence[Phase]
) -> None:
    """Refuses a new branch that would not train on what the user expects."""
    if parent.step >= (steps := phases[-1].last_step):
        raise InputError(
            f"The branch would end at step {steps:,}, and it starts at {parent.step:,}. Its steps "
            "count from its parent's beginning, so raise train.steps."
        )
    read = {name for each in phases if each.last_step > parent.step for name, _ in each.mixture}
    if not settings.origin.own_keys & {"data.source", "data.mixture"}:
        if corpus.fingerprint != parent.config["fingerprints"]["data"]:
            raise InputError(
                f"The text of {parent.folder} is no longer the one that it was trained on. Name "
                f"the text for the branch as data.source, such as {parent.folder / CORPUS_FOLDER}."
            )
    elif corpus.fingerprint != parent.config["fingerprints"]["data"]:
        for source in corpus.sources:
            if source.share and source.store.fingerprint not in read:
                raise InputError(
                    f"The branch would never read {source.name}, because the phases that are left "
                    "have text of their own. Give it other phases, or none with --config.phases=''."
                )


def before_decay_if_lengthened(
    past: RunFolder, settings: PretrainSettings, steps: int
) -> RunFolder:
    """A longer run would still have been at its peak rate, so it goes back to before the decay."""
    old = past.schedule
    is_longer = steps > old.last_step and settings.train.schedule == "wsd"
    if is_longer and old.decay_start in past.kept_steps and old.decay_start in past.steps[:-1]:
        return past.at(old.decay_start)
    return past


def leaves_an_ending(home: RunFolder, step: int, steps: int) -> bool:
    """Returns whether a run goes back to `step` to be lengthened, or did at its last try."""
    ending = home.folder / f"{run_layout.ENDING}{home.planned_steps}"
    return home.step > step or (steps > home.planned_steps and ending.exists())


def steps_to_keep(settings: PretrainSettings, schedule: Schedule, home: RunFolder) -> list[int]:
    """Returns the step before the planned decay, and those before the run's earlier decays."""
    return sorted({*home.kept_steps, *[schedule.decay_start] * (settings.train.schedule == "wsd")})


def start_branch(
    parent: RunFolder,
    folder: storage.Path,
    layouts: Mapping[str, Any],
    write_config: Callable[[], None],
) -> None:
    """Copies the parent up to its last step. From then on, the branch is a run that resumes."""

    def copy() -> None:
        checkpoint = checkpoint_files.read(parent.folder / LATEST, parent.step, layouts)
        # The branch may train on other text, so the collapse guard forgets the parent's losses.
        checkpoint.notes["watch"] = {"healthy_step": parent.step}
        _copy_logs(parent, folder)
        checkpoint_files.write(folder / LATEST, checkpoint)

    say(f"Branching from step {parent.step:,} of {parent.folder}.")
    write_config()
    hosts.on_leader(copy)


def keep_ending(home: RunFolder, step: int, layouts: Mapping[str, Any]) -> None:
    """Moves the checkpoints after `step` into a run folder of their own, inside this one.

    It is safe to repeat. They must be gone before the longer run's config.json is written.
    """
    if not (later := [each for each in home.steps if each > step]):
        return
    config = (home.folder / CONFIG_FILE).read_bytes()
    name = f"{run_layout.ENDING}{home.planned_steps}"
    folders = (home.folder / (f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))

    def move() -> None:
        files = (each / CONFIG_FILE for each in folders)
        ending = next(x for x in files if not x.exists() or x.read_bytes() == config).parent
        storage.write_bytes(ending / CONFIG_FILE, config)
        for file in (home.folder / FOLDER).iterdir():
            storage.write_bytes(ending / FOLDER / file.name, file.read_bytes())
        if RunFolder(ending).step <= home.step:  # A later try may find some steps gone.
            _copy_logs(home, ending)
        _copy_checkpoints(home.folder, ending, later, layouts)
        for each in reversed(later):
            checkpoint_files.remove(home.folder / LATEST, each)
        say(f"The earlier ending, up to step {later[-1]:,}, is now the run folder {ending}.")

    hosts.on_leader(move)
    home.steps = [each for each in home.steps if each <= step]


def _copy_logs(source: RunFolder, target: storage.Path) -> None:
    rows = [row for row in read_metrics(source.folder) if row["step"] <= source.step]
    MetricsLog(rows).write_to(target)
    gone_back = rollbacks.read_rollbacks(source.folder)
    rollbacks.write_rollbacks(target, [each for each in gone_back if each.to_step <= source.step])


def _copy_checkpoints(
    source: storage.Path, target: storage.Path, steps: Sequence[int], layouts: Mapping[str, Any]
) -> None:
    for step in sorted(set(steps) - set(run_layout.saved_steps(target / LATEST))):
        try:
            checkpoint = checkpoint_files.read(source / LATEST, step, layouts)
        except checkpoint_files.Damaged as damage:
            say(f"Warning: {damage.finding} It is not kept.")
        else:
            checkpoint_files.write(target / LATEST, checkpoint)
