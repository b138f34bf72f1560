"""The kernel cache, in separate processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hellingerpm as hpm

PACKAGE_DIRECTORY = Path(hpm.__file__).parent
KERNEL_SOURCE = """{imports}
from hellingerpm.numerics.compilation import jit

@jit
def {name}():
    return {expression}
"""


@pytest.fixture
def package_copy(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "hellingerpm", ignore=ignore)


def run_python(source, package, environment):
    process = subprocess.run(
        [sys.executable, "-c", source],
        cwd=package.parent,
        env=environment | {"PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def write_kernel(package, name, expression, callee=None):
    imports = f"from hellingerpm.{callee} import {callee}" if callee else ""
    source = KERNEL_SOURCE.format(imports=imports, name=name, expression=expression)
    (package / f"{name}.py").write_text(source)


def test_a_changed_indirect_callee_invalidates_the_cache(package_copy, tmp_path):
    # An empty __init__ avoids importing PyMC in each process.
    (package_copy / "__init__.py").write_text("")
    write_kernel(package_copy, "inner", "1")
    write_kernel(package_copy, "middle", "inner() + 10", callee="inner")
    write_kernel(package_copy, "outer", "middle() + 100", callee="middle")
    source = "from hellingerpm.outer import outer; print(outer(), outer.stats.cache_hits.total())"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    assert run_python(source, package_copy, environment) == ["111", "0"]
    assert run_python(source, package_copy, environment) == ["111", "1"]
    write_kernel(package_copy, "inner", "1 + 1")
    assert run_python(source, package_copy, environment) == ["112", "0"]


def test_a_fit_needs_no_writable_home_or_package_directory(package_copy, tmp_path):
    # Root ignores permissions, but cannot create a directory at or below a regular file.
    for initializer in list(package_copy.rglob("__init__.py")):
        initializer.with_name("__pycache__").touch()
    (tmp_path / "file").touch()
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("XDG_", "NUMBA_", "PYTENSOR", "MPL"))
    } | {"HOME": str(tmp_path / "file" / "home")}
    source = """
import os
original = dict(os.environ)
import hellingerpm as hpm
fit = hpm.Model.from_sample([1.0, 2.0, 4.0, 9.0]).fit("mle")
changed_variables = {name for name, _ in os.environ.items() ^ original.items()}
print(hpm.__file__, float(fit.params.mu), *changed_variables)
"""
    path, mean, *changed_variables = run_python(source, package_copy, environment)
    assert Path(path).parent == package_copy
    assert float(mean) == pytest.approx(4.0)
    assert changed_variables == []
