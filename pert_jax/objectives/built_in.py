"""The built-in objectives, by name."""

from collections.abc import Callable

from pert_jax.objectives.distill import Distill
from pert_jax.objectives.mac import Mac
from pert_jax.objectives.matching import Matching
from pert_jax.objectives.mlm import Mlm
from pert_jax.objectives.objective import Objective
from pert_jax.objectives.perlm_mlm import PerlmMlm
from pert_jax.objectives.perlm_variants import PerlmVariants
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.criterion import check_choice


def _mlm(settings: PretrainSettings) -> Mlm:
    return Mlm(settings.mlm, matching=Matching(settings.matching))


_MAKERS: dict[type[Objective], Callable[[PretrainSettings], Objective]] = {
    # With its keys at their defaults, `PerlmVariants` is the plain `Perlm` of perlm.py.
    PerlmVariants: lambda settings: PerlmVariants(settings.perlm),
    Mlm: _mlm,
    PerlmMlm: lambda settings: PerlmMlm(
        PerlmVariants(settings.perlm), _mlm(settings), settings.perlm_mlm
    ),
    Mac: lambda settings: Mac(
        settings.mlm,
        settings.mac.synonyms,
        settings.mac.embeddings or settings.init_from,
        settings.data.encoding,
    ),
    Distill: lambda settings: Distill(settings.teacher),
}
OBJECTIVES = {kind.name: make for kind, make in _MAKERS.items()}


def objective_of(settings: PretrainSettings) -> Objective:
    chosen = settings.objective
    check_choice(chosen, OBJECTIVES, Objective)
    return OBJECTIVES[chosen](settings) if isinstance(chosen, str) else chosen


def unused_keys(objective: Objective) -> set[str]:
    """The config keys and sections that belong to other objectives."""
    return {key for each in _MAKERS for key in each.own_keys} - {*objective.own_keys}
