"""What every command shares: its parser, its exit codes, and one message for a failure."""

import argparse
import dataclasses
import io
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from pert_jax.errors import InputError, Interrupted, PertError
from pert_jax.runtime.console import full_traceback, say
from pert_jax.runtime.process import DEBUG_VARIABLE, STOP_SIGNALS, is_debugging, set_up_libraries

_DEBUG_FLAG = "--debug"
_OVERRIDE = re.compile(r"--(no)?config\.([^=]+)(?:=(.*))?", re.DOTALL)
_FAREWELL_SECONDS, _LONG_FAREWELL_SECONDS = 15, 120  # A failing host waits so long for the others.
_LOST_HOST = re.compile(r"(?i)gloo|coordination.?service|^UNAVAILABLE|^DEADLINE_EXCEEDED")


@dataclasses.dataclass(frozen=True)
class Flag:
    """An override's value as it was typed. It gets its key's type once the config is loaded."""

    text: str | bool  # A flag with no value is True, and one that starts with --no is False.


def split_overrides(argv: Sequence[str]) -> tuple[dict[str, Flag], list[str]]:
    """Returns the `--config.KEY=VALUE` flags by key, and the other arguments."""
    overrides, rest, waiting = {}, [], list(argv)
    while waiting:
        if not (flag := _OVERRIDE.fullmatch(argument := waiting.pop(0))):
            rest.append(argument)
            continue
        no, name, text = flag.groups()
        if text is None and not no and waiting and not waiting[0].startswith("--"):
            text = waiting.pop(0)
        if name in overrides:
            say(f"--config.{name} is given more than once. The later value, {text}, is used.")
        overrides[name] = Flag(not no if text is None else text)
    return overrides, rest


class _StoreLast(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not self.default:
            say(f"{flag} is given more than once. The later value, {value}, is used.")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None, epilog: str | None = None) -> None:
        super().__init__(
            prog=f"pert-jax {name}",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.register("action", None, _StoreLast)
        self.add_argument(
            _DEBUG_FLAG, action="store_true", help="show the libraries' messages, and tracebacks"
        )

    def add_config(self, shipped: str, required: bool = True) -> None:
        self.add_argument("--config", required=required, help=f"a file, or a name: {shipped}")

    def parse_with_overrides(
        self, argv: Sequence[str]
    ) -> tuple[argparse.Namespace, dict[str, Flag]]:
        overrides, rest = split_overrides(argv)
        return self.parse_args(rest), overrides

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def run(main: Callable[[Sequence[str]], None], argv: Sequence[str] | None = None) -> NoReturn:
    argv = sys.argv[1:] if argv is None else argv
    if _DEBUG_FLAG in argv:  # The libraries must know before they are imported.
        os.environ[DEBUG_VARIABLE] = "1"
    set_up_libraries()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Chinese must print under LC_ALL=C too.
            stream.reconfigure(encoding="utf-8", errors="replace")
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _report_unraisable
    try:
        main([argument for argument in argv if argument != _DEBUG_FLAG])
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, as after `| head`.
        os._exit(128 + signal.SIGPIPE)
    except (Exception, KeyboardInterrupt) as error:
        _fail(error)
    sys.exit(0)


def _explain(error: BaseException) -> tuple[int, str]:
    """Returns the exit code and the message."""
    if isinstance(error, PertError):
        return error.exit_code, str(error) if isinstance(error, Interrupted) else f"Error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return Interrupted.exit_code, "Interrupted. Run the same command to continue."
    if isinstance(error, OSError):
        is_mistake = isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError)
        advice = "Check the path, its permissions and the free space, and run the command again."
        return InputError.exit_code if is_mistake else 1, f"Error: {error}. {advice}"
    if _distributed() and _LOST_HOST.search(str(error)):
        return 1, "Lost contact with another host. That host's output or log has the cause."
    return 1, "".join(traceback.format_exception(error)).rstrip()


def _report_unraisable(event: Any) -> None:
    # After one write fails, TensorStore complains so of every other that was under way.
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def _fail(error: BaseException) -> NoReturn:
    code, message = _explain(error)
    if is_debugging():
        print(full_traceback(error), file=sys.stderr)
    print(message, file=sys.stderr, flush=True)
    sys.stdout.flush()
    # If the coordinator exited first, JAX would abort the others before their own message and exit
    # code. Hosts that know of the error are sure to come, however long they clean up.
    if distributed := _distributed():
        is_relayed = getattr(error, "is_relayed", False)
        farewell = threading.Thread(target=distributed.shutdown, daemon=True)
        farewell.start()
        farewell.join(_LONG_FAREWELL_SECONDS if is_relayed else _FAREWELL_SECONDS)
    # A normal exit would wait for hosts and threads that may never finish.
    os._exit(code)


def _distributed() -> Any:
    """Returns `jax.distributed`, if this process is one of several hosts."""
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    return distributed if distributed and distributed.is_initialized() else None
