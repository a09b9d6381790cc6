"""Compiled plans on disk, under a digest of all that decides one.

A file appears whole or not at all, and has a checksum, so processes share the folder without a lock. A folder that cannot
be used only makes compiling slower.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import warnings
from pathlib import Path

from . import _native
from ._native import Error

DEFAULT_MEBIBYTES = 1024
# Only such files are ever removed. One with a further ending is still being written, or its process was killed.
OWN_FILE = re.compile(r"[0-9a-f]{64}\.tgp(\.\w+)?")


def folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TG_CACHE_DIR") or caches / "tg")


def max_bytes() -> int:
    text = os.environ.get("TG_CACHE_MIB") or str(DEFAULT_MEBIBYTES)
    if not text.isdecimal():
        raise Error(f"TG_CACHE_MIB is {text!r}, but must be a number of mebibytes")
    return int(text) << 20


def file_name(model: _native.Model, flags: list[str]) -> str:
    library = os.stat(_native.__file__)
    build = f"{library.st_size} {library.st_mtime_ns}\n"
    return hashlib.sha256((build + model.fingerprint(flags)).encode()).hexdigest() + ".tgp"


def read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        # A plan is native code, so another user's is not run.
        if os.fstat(file.fileno()).st_uid == os.geteuid() and _native.Session.is_plan(plan := file.read()):
            os.utime(file.fileno())
            return plan
    return None


def write(path: Path, plan: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=path.name + ".", delete=False) as file:
        file.write(plan)
    with contextlib.suppress(FileNotFoundError):
        os.replace(file.name, path)


def trim(cache: Path, limit: int) -> None:
    """Removes the plans that were used longest ago."""
    files = []
    for path in cache.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if OWN_FILE.fullmatch(path.name):
                files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        total += status.st_size
        if total > limit:
            path.unlink(missing_ok=True)


def compiled_plan(model: _native.Model, flags: list[str]) -> bytes:
    limit = max_bytes()
    path = folder() / file_name(model, flags)
    if limit > 0 and (known := read(path)):
        return known
    plan = model.plan(flags).compile()
    if len(plan) <= limit:
        try:
            write(path, plan)
            trim(path.parent, limit)
        except OSError as error:
            warnings.warn(f"tg cannot keep compiled plans in {path.parent}: {error}", stacklevel=2)
    return plan
