"""The keys that pretraining and fine-tuning share."""

import dataclasses

from pert_jax.settings.keys import Origin, Resume, key

SHORTEST_SEQUENCE, LONGEST_SEQUENCE = 16, 8192
DTYPES = ("float32", "bfloat16")
FREE, ANNOUNCED = Resume.FREE, Resume.ANNOUNCED


@dataclasses.dataclass(frozen=True)
class Seeded:
    seed: int = key(
        0, "Seeds the weights, the data order, the corruption and dropout", high=2**31 - 1000
    )


@dataclasses.dataclass(frozen=True)
class Continued:
    init_from: str = key(
        "", "A model to start from. Its family, size and tokenizer replace the config's"
    )
    origin: Origin = dataclasses.field(default=Origin(), kw_only=True, compare=False)


@dataclasses.dataclass(frozen=True)
class Encoded:
    encoding: str = key(
        "", "The encoding of files that are not UTF-8, such as `gb18030`", resume=FREE
    )
    format: str = key(
        "",
        "The format of the data files. If empty, each file's suffix decides",
        one_of=(
            "",
            "text",
            "jsonl",
            "json",
            "csv",
            "tsv",
            "parquet",
            "arrow",
            "wikiextractor",
            "conll",
        ),
        resume=FREE,
    )


@dataclasses.dataclass(frozen=True)
class TokenizerSettings:
    tokenizer: str = key(
        "",
        "A SentencePiece model, a `vocab.txt`, or a Hugging Face name or folder. If empty, a "
        "SentencePiece model is trained",
        resume=FREE,
    )
    vocab_size: int = key(32_000, "The size of a tokenizer trained here", low=16, high=1_000_000)
    lowercase: bool | None = key(
        None, "Overrides a WordPiece vocabulary's casing, or lower-cases a trained tokenizer"
    )


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    layers: int = key(12, "Transformer layers", low=1, high=256)
    hidden: int = key(768, "The hidden size", low=8, high=16_384)
    heads: int = key(12, "Attention heads", low=1)
    init: str = key(
        "bert",
        "The weight initialisation. With `neighbour`, heads start by attending to nearby tokens. "
        "`counts` adds token embeddings from a pretraining corpus's co-occurrences",
        one_of=("bert", "neighbour", "counts"),
    )
    dropout: float = key(
        0.1, "Dropout on hidden states, and in BERT's layers on attention weights", high=0.9
    )
    attention: str = key(
        "auto",
        "On an accelerator, `auto` takes the fused kernel if it proves right and faster",
        one_of=("auto", "plain", "fused"),
        resume=FREE,
    )
    family: str = key(
        "bert", "The architecture of a model from scratch", one_of=("bert", "modernbert")
    )
    intermediate: int = key(
        0,
        "The MLP's width. 0 means 4 times `model.hidden` in BERT, and 1.5 times in ModernBERT",
        high=65_536,
    )
    global_every: int = key(
        3,
        "In a ModernBERT, the first of every so many layers sees the whole sequence. The others "
        "see 64 tokens on each side",
        low=1,
    )
    transfer_vocabulary: bool = key(
        False,
        "Moves `init_from` to `data.tokenizer`, or to a newly trained one. Its embeddings start "
        "from the old ones",
    )


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    steps: int = key(
        0,
        "The length of the run, over all phases. Setting it clears `train.epochs`. If both are 0, "
        "a fine-tuning works its length out",
        high=2**31 - 2,
        resume=ANNOUNCED,
    )
    epochs: float = key(
        0.0, "The length of the run in epochs. Setting it clears `train.steps`", resume=ANNOUNCED
    )
    batch_size: int = key(
        32,
        "The global batch: packed sequences of `data.seq_len` in pretraining, and examples or "
        "windows in fine-tuning",
        low=1,
        high=1 << 20,
    )
    microbatch_size: int = key(
        32,
        "The most sequences that a device takes at once; larger batches use gradient accumulation. "
        "A short phase takes the same number of tokens, and a CPU takes at most 4,096. 0 means as "
        "many as hold 4,096 tokens",
        resume=FREE,
    )
    optimizer: str = key(
        "adamw",
        "`muon` uses Muon for the layers' matrices, at ten times the learning rate, and AdamW for "
        "the other weights",
        one_of=("adamw", "muon"),
    )
    learning_rate: float | None = key(
        None,
        "The peak learning rate. If unset, it is worked out from the model and the batch",
        kind=float,
        resume=ANNOUNCED,
    )
    position_rate_factor: float = key(
        1.0, "Multiplies the learning rate of the position embeddings and the pointer's bias"
    )
    vector_rate_factor: float = key(1.0, "Multiplies the learning rate of the norms and the biases")
    layer_decay: float = key(
        1.0,
        "Each layer's learning rate is this times that of the layer above it. The heads have the "
        "whole rate, and the embeddings the lowest",
        low=0.01,
        high=1,
    )
    freeze_embeddings: bool = key(False, "Leaves the embeddings as they are")
    freeze_layers: int = key(0, "Leaves this many of the lowest layers as they are", high=256)
    schedule: str = key(
        "linear",
        "After the warm-up, `linear` falls to zero. `wsd` (warm-up, stable, decay) holds the peak "
        "and falls only at the end, so a run can be lengthened",
        one_of=("linear", "wsd"),
        resume=ANNOUNCED,
    )
    warmup: float = key(0.1, "The warm-up, as a fraction of the steps", high=1, resume=ANNOUNCED)
    warmup_steps: int = key(
        0, "The warm-up in steps, in place of `train.warmup`", high=2**31 - 2, resume=ANNOUNCED
    )
    decay: float = key(
        0.5, "With `wsd`, the fraction of the steps that decays to zero", high=1, resume=ANNOUNCED
    )
    weight_decay: float = key(0.01, "Weight decay. Biases, norms and the pooler have none")
    clip_norm: float = key(1.0, "The gradient's largest global norm. 0 turns clipping off")
    dtype: str = key(
        "auto",
        "The compute type; weights stay float32. `auto` is bfloat16 on an accelerator that has it, "
        "and otherwise float32",
        one_of=("auto", *DTYPES),
        resume=FREE,
    )
    fsdp: bool = key(False, "Shards the weights and the optimiser state", resume=FREE)
    remat: bool = key(
        False, "Keeps only the matrix products for the backward pass, to save memory", resume=FREE
    )
    platform: str = key(
        "",
        "Stops the job if JAX finds another kind of device",
        one_of=("", "cpu", "gpu", "tpu"),
        resume=FREE,
        is_kept=False,
    )
    max_minutes: float = key(
        0.0,
        "Saves and stops, with exit 75, this long after the command began. 0 means no limit",
        resume=FREE,
        is_kept=False,
    )
    log_every: int = key(
        0,
        "Steps between lines of `metrics.jsonl`. 0 means 100, and fewer in the first 1,000 steps",
        resume=FREE,
    )
    tracker: str = key(
        "",
        "Also sends those lines to Weights & Biases, trackio or MLflow",
        one_of=("", "wandb", "trackio", "mlflow"),
        resume=FREE,
    )
    eval_every: int = key(
        0,
        "Steps between evaluations. 0 means at the end of pretraining, and after each epoch of "
        "fine-tuning",
        resume=FREE,
    )
    checkpoint_every: int = key(
        1000, "Steps between checkpoints. The last step is always saved", low=1, resume=FREE
    )
    keep_checkpoints: int = key(
        3,
        "How many recent checkpoints are kept. Pretraining also keeps its last healthy one",
        low=1,
        resume=FREE,
    )
    keep_every: int = key(
        0,
        "Multiples of this step are saved and never deleted. A change that would delete one is "
        "refused",
        resume=FREE,
    )
    profile_steps: tuple[int, ...] = key(
        (),
        "The first and last step of a profiler trace, such as `'(10, 12)'`",
        resume=FREE,
        is_kept=False,
    )

    @property
    def problem(self) -> str | None:
        if self.steps and self.epochs:
            return "Set one of train.steps and train.epochs, and leave the other at 0."
        traced = self.profile_steps
        if traced and not (len(traced) == 2 and 1 <= traced[0] <= traced[1]):
            return 'train.profile_steps must be a first and a last step, such as "(10, 12)".'
        return None
