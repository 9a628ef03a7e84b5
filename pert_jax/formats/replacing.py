"""Puts a finished export in place. Wherever that is cut short, the old or the new one is whole."""

import os
import shutil

from pert_jax.formats.ownership import own_files
from pert_jax.formats.transformers_names import WEIGHTS_FILE
from pert_jax.runtime import folders, storage
from pert_jax.runtime.run_layout import CONFIG_FILE

INCOMING = ".incoming"  # In a bucket: the new export, until it has been copied over the old one


def put_in_place(draft: storage.Path, out: storage.Path) -> None:
    if storage.is_remote(out):
        folders.copy_to_bucket(draft, out / INCOMING, last=CONFIG_FILE)
        recover(out)
    elif out.exists():
        _replace(draft, out)
    else:
        folders.move_durably(draft, out)


def recover(out: storage.Path) -> None:
    """Finishes or undoes a replacement that was cut short."""
    if storage.is_remote(out):
        if (out / INCOMING / CONFIG_FILE).exists():
            _copy_incoming(out)
        storage.remove_folder(out / INCOMING)
    elif out.exists():
        storage.remove_folder(_replaced(out))
    elif _replaced(out).exists():
        os.rename(_replaced(out), out)


def _copy_incoming(out: storage.Path) -> None:
    # The weights go first, so that nothing loads the rest. The config lists it, and goes last.
    for name in sorted(own_files(out), key=lambda x: (x == CONFIG_FILE, x != WEIGHTS_FILE)):
        (out / name).unlink()
    folders.copy_to_bucket(out / INCOMING, out, last=CONFIG_FILE)
    (out / INCOMING / CONFIG_FILE).unlink()


def _replace(draft: storage.Path, out: storage.Path) -> None:
    earlier = {str(out / name) for name in own_files(out)}

    def is_earlier(path: str) -> bool:
        """A folder is if it holds something, and nothing of the user's."""
        inside = [] if os.path.islink(path) or not os.path.isdir(path) else os.listdir(path)
        return all(is_earlier(f"{path}/{name}") for name in inside) if inside else path in earlier

    shutil.copytree(
        out,
        draft,
        symlinks=True,
        ignore=lambda at, names: [name for name in names if is_earlier(f"{at}/{name}")],
        dirs_exist_ok=True,
    )
    if folders.exchange(draft, out):
        return
    try:  # A network file system needs two renames.
        os.rename(out, _replaced(out))
        os.rename(draft, out)
    finally:
        recover(out)


def _replaced(out: storage.Path) -> storage.Path:
    return out.parent / f".{out.name}.replaced"
