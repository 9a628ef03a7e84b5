"""Each recipe's real step beside the plain JAX step and, on a GPU, compiled PyTorch."""

import dataclasses
import importlib.util
import multiprocessing
import shutil
import time
from collections.abc import Callable, Mapping
from concurrent import futures

import jax

from benchmarks.our_step import made_up_batch, our_step, stepping
from benchmarks.plain_bert import plain_step
from pert_jax.model.families import family_of, new_architecture
from pert_jax.runtime.console import say
from pert_jax.runtime.stopwatch import alternate
from pert_jax.settings.pretraining import PretrainSettings
from pert_jax.training import hardware, hosts
from pert_jax.training.mesh import make_mesh, shard_batch

_ROUNDS, _STEPS_PER_ROUND = 3, 5
_PYTORCH_SHARE = 0.4  # Of the command's time


@dataclasses.dataclass(frozen=True)
class Timed:
    table: str
    fast: PretrainSettings  # With the batch that was timed
    step_seconds: float  # Of the fast recipe
    compile_seconds: float


def time_steps(setups: Mapping[str, PretrainSettings], vocab_size: int, seconds: int) -> Timed:
    """The last recipe is the fast one. Each device takes one microbatch per step."""
    pytorch = _in_pytorch(setups, vocab_size, _PYTORCH_SHARE * seconds)  # Before JAX takes the GPU
    hosts.start("")
    devices = jax.device_count()
    sized = {name: _with_batch(settings, devices) for name, settings in setups.items()}
    say(f"Compiling the steps for {hosts.describe()}.")
    started = time.monotonic()
    with futures.ThreadPoolExecutor(2 * len(sized)) as compilers:
        compiling = {
            (name, kind): compilers.submit(build, settings, vocab_size, _STEPS_PER_ROUND)
            for name, settings in sized.items()
            for kind, build in (("pert_jax", our_step), ("plain JAX", _plain))
            if build is our_step or settings.model.family == "bert"  # The plain step is a BERT's.
        }
    compile_seconds = time.monotonic() - started
    rounds = alternate(_ROUNDS, *(each.result() for each in compiling.values()))
    timed = dict(zip(compiling, rounds, strict=True)) | pytorch

    peak = hardware.peak_flops(jax.devices()[0].device_kind)
    table = [f"{hosts.describe()}, JAX {jax.__version__}\n"]
    table += ["| Recipe | Step | Tokens/s per device | Utilisation | pert_jax's speed over it |"]
    table += ["|---|---|---|---|---|"]
    for (name, kind), round_seconds in sorted(timed.items(), key=lambda item: item[0][0]):
        settings, step_seconds = sized[name], round_seconds / _STEPS_PER_ROUND
        rows, length = settings.train.microbatch_size, settings.data.seq_len
        flops = family_of(new_architecture(settings.model, vocab_size, length)).training_flops(
            rows, length
        )
        utilisation = f"{flops / step_seconds / peak:.1%}" if peak else "peak unknown"
        speed, ratio = rows * length / step_seconds, round_seconds / timed[name, "pert_jax"]
        table.append(f"| {name} | {kind} | {speed:,.0f} | {utilisation} | {ratio:.2f} |")
    *_, last = sized
    step_seconds = timed[last, "pert_jax"] / _STEPS_PER_ROUND
    return Timed("\n".join(table), sized[last], step_seconds, compile_seconds)


def _with_batch(settings: PretrainSettings, devices: int) -> PretrainSettings:
    train = dataclasses.replace(settings.train, batch_size=devices * settings.train.microbatch_size)
    return dataclasses.replace(settings, train=train)


def _plain(settings: PretrainSettings, vocab_size: int, repeats: int) -> Callable[[], None]:
    mesh, size = make_mesh(), new_architecture(settings.model, vocab_size, settings.data.seq_len)
    batch = shard_batch(made_up_batch(settings, vocab_size), mesh)
    step, start = plain_step(size, settings.model.dropout, mesh)
    return stepping(step, start(batch), (batch,), repeats)


def _in_pytorch(
    setups: Mapping[str, PretrainSettings], vocab_size: int, seconds: float
) -> dict[tuple[str, str], float]:
    """Times one GPU, in a process that gives its memory back and is ended if it runs late."""
    if not shutil.which("nvidia-smi"):
        return {}
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        say("Leaving PyTorch out: install torch and transformers to compare with it.")
        return {}
    found, deadline = {}, time.monotonic() + seconds
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for name, settings in setups.items():
            say(f"Compiling and timing {name} in PyTorch.")
            result = pool.apply_async(_pytorch_round, (_with_batch(settings, 1), vocab_size))
            try:
                found[name, "compiled PyTorch"] = result.get(deadline - time.monotonic())
            except Exception as error:  # The peer's failure must not cost the other figures.
                say(f"Leaving PyTorch out of {name}: {type(error).__name__} {error}")
    return found


def _pytorch_round(settings: PretrainSettings, vocab_size: int) -> float:
    from benchmarks.pytorch_step import pytorch_step

    return alternate(_ROUNDS, pytorch_step(settings, vocab_size, _STEPS_PER_ROUND, "cuda"))[0]
