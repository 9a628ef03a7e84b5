"""The size and shape of an encoder."""

import dataclasses

from pert_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A family with further options subclasses it. Run folders and exports store every field."""

    vocab_size: int
    hidden: int
    layers: int
    heads: int
    intermediate: int
    max_positions: int
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    activation: str = "gelu"
    family: str = "bert"
    ties_embeddings: bool = True  # Whether the masked-token head's output matrix is the token table

    def __str__(self) -> str:
        return f"{self.layers} x {self.hidden}, {self.heads} heads, {self.vocab_size:,} pieces"

    @property
    def embedding_width(self) -> int:
        return self.hidden

    def check_length(self, seq_len: int) -> None:
        if seq_len > self.max_positions:
            raise InputError(
                f"data.seq_len is {seq_len} and the model has {self.max_positions} positions. "
                f"Use {self.max_positions} or less."
            )
