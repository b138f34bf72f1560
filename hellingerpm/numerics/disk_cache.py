"""The directories that hold compiled code between processes."""

import atexit
import hashlib
import os
import re
import shutil
import sys
import tempfile
from functools import cache
from importlib import import_module
from pathlib import Path

from platformdirs import user_cache_path

_PACKAGE_IMPORT = re.compile(rb"^from (hellingerpm[\w.]*) import", re.MULTILINE)


@cache
def get_kernel_directory(module_name: str) -> Path:
    """Return the cache directory of a module's kernels.

    Its name holds a hash of the module's source and of every package module that it imports,
    directly or not, so that a change to any callee or constant selects another directory.
    """
    sources: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        if (name := pending.pop()) not in sources:
            sources[name] = _read_source(name)
            pending += map(bytes.decode, _PACKAGE_IMPORT.findall(sources[name]))
    digest = hashlib.sha256(b"\0".join(sources[name] for name in sorted(sources))).hexdigest()
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path()) / "hellingerpm"
    return root / f"{module_name}-{digest[:16]}"


@cache
def _read_source(module_name: str) -> bytes:
    return Path(str(sys.modules[module_name].__file__)).read_bytes()


def import_pytensor() -> None:
    """Import PyTensor, with a temporary compile directory if the home directory is read-only.

    PyTensor raises on import when it cannot create ``~/.pytensor``. A directory that the user has
    configured takes precedence, and the environment is left as it was.
    """
    home, flags = Path(os.path.expanduser("~")), os.environ.get("PYTENSOR_FLAGS")
    default = home / ".pytensor"
    config_file = Path(os.environ.get("PYTENSORRC", home / ".pytensorrc"))
    configuration = (flags or "") + (config_file.read_text() if os.path.isfile(config_file) else "")
    writable = os.access(default if os.path.exists(default) else home, os.W_OK | os.X_OK)
    if writable or "compiledir" in configuration or "pytensor" in sys.modules:
        return
    directory = tempfile.mkdtemp(prefix="pytensor-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    os.environ["PYTENSOR_FLAGS"] = ",".join(filter(None, [flags, f"base_compiledir={directory}"]))
    try:
        import_module("pytensor")
    finally:
        if flags is None:
            del os.environ["PYTENSOR_FLAGS"]
        else:
            os.environ["PYTENSOR_FLAGS"] = flags
