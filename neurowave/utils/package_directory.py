"""A vendor's packages, installed on first use into a cache directory that is first on a child's `PYTHONPATH`."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock

from neurowave.errors import NeurowaveError
from neurowave.utils.cache_directory import get_cache_directory

ERROR_LINE_COUNT = 12


def create_child_environment(package_directory: Path) -> dict[str, str]:
    """The environment variables under which this interpreter imports from `package_directory`, with one thread."""
    search_path = os.pathsep.join(filter(None, (str(package_directory), os.environ.get("PYTHONPATH"))))
    thread_limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    return os.environ | thread_limits | {"PYTHONPATH": search_path}


def run_script(name: str, arguments: Sequence[str | Path], environment: Mapping[str, str]) -> None:
    """Run this interpreter with `arguments`. `name` is the simulator that the script runs, for the error message."""
    child = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    if child.returncode:
        lines = child.stderr.splitlines()[-ERROR_LINE_COUNT:]
        raise NeurowaveError("\n".join([f"{name} failed with exit status {child.returncode}.", *lines]))


def get_package_directory(name: str, pins: Sequence[str], install: Callable[[Path], None]) -> Path:
    """The directory for `pins`, which `install` creates on first use. It exists only once it is complete."""
    cache = get_cache_directory()
    key = hashlib.sha256(" ".join((sysconfig.get_platform(), *pins)).encode()).hexdigest()[:12]
    directory = cache / f"{name.lower()}-{sys.implementation.cache_tag}-{key}"
    try:
        if not directory.is_dir():
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.with_suffix(".lock")):
                if not directory.is_dir():
                    print(f"Installing {name} into {directory}. This happens once.", file=sys.stderr)
                    _install_atomically(directory, install)
    except OSError as error:
        raise NeurowaveError(
            f"Cannot set up {name} in {cache}: {error}. Set NEUROWAVE_CACHE to another directory."
        ) from None
    return directory


def run_pip_install(
    name: str, directory: Path, arguments: Sequence[str], environment: Mapping[str, str] | None = None
) -> None:
    """Install the packages in `arguments` into `directory`, without their dependencies."""
    # -P, or Python would take a pip.py in the current directory for pip.
    command = [sys.executable, "-P", "-m", "pip", "install", "--target", str(directory), "--no-user", "--no-deps"]
    command += ["--no-input", "--quiet", "--disable-pip-version-check", *arguments]
    pip = subprocess.run(command, capture_output=True, text=True, env=environment)
    if pip.returncode:
        reason = "\n".join(pip.stderr.splitlines()[-5:]) or f"It ended with status {pip.returncode}."
        raise NeurowaveError(f"pip could not install {name}:\n{reason}\nRun the command again once pip works.")


def _install_atomically(directory: Path, install: Callable[[Path], None]) -> None:
    for stale_directory in directory.parent.glob(f"{directory.name}*.part"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    # A unique name, because the pip of a killed installation may still be writing to the previous directory.
    staging_directory = Path(mkdtemp(prefix=f"{directory.name}.", suffix=".part", dir=directory.parent))
    try:
        install(staging_directory / "packages")
        (staging_directory / "packages").rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
