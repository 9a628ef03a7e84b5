"""The built-in objectives, by name."""

from collections.abc import Callable

from pert_jax.objectives.distill import Distill
from pert_jax.objectives.mac import Mac
from pert_jax.objectives.mlm import Mlm
from pert_jax.objectives.objective import Objective
from pert_jax.objectives.perlm_mlm import PerlmMlm
from pert_jax.objectives.perlm_variants import PerlmVariants
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training.criterion import check_choice

OBJECTIVES: dict[str, Callable[[PretrainSettings], Objective]] = {
    "perlm": lambda settings: PerlmVariants(settings.perlm),  # By default this is plain `Perlm`.
    "mlm": lambda settings: Mlm(settings.mlm),
    "perlm+mlm": lambda settings: PerlmMlm(
        PerlmVariants(settings.perlm), Mlm(settings.mlm), settings.perlm_mlm
    ),
    "mac": lambda settings: Mac(
        settings.mlm,
        settings.mac.synonyms,
        settings.mac.embeddings or settings.init_from,
        settings.data.encoding,
    ),
    "distill": lambda settings: Distill(settings.teacher),
}


def objective_of(settings: PretrainSettings) -> Objective:
    chosen = settings.objective
    check_choice(chosen, OBJECTIVES, Objective)
    return OBJECTIVES[chosen](settings) if isinstance(chosen, str) else chosen


def unused_keys(objective: Objective) -> set[str]:
    """The config keys and sections that belong to other objectives."""
    return {key for each in (PerlmMlm, Mac, Distill) for key in each.own_keys} - {
        *objective.own_keys
    }
