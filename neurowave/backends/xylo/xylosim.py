"""Runs a program in SynSense's simulator, which is built on first use and runs in a child process."""

import os
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from neurowave.backends.xylo.program import Program
from neurowave.backends.xylo.specification import write_specification
from neurowave.utils.package_directory import (
    create_child_environment,
    get_package_directory,
    run_pip_install,
    run_script,
)

RUNNER = Path(str(files("neurowave.runners") / "xylo_runner.py"))
PINS = ("xylosim==0.1.3",)
COMPILER_FLAGS = "-O0 -g0"


def get_xylosim_environment() -> dict[str, str]:
    """The environment variables under which neurowave's own interpreter imports xylosim."""
    return create_child_environment(get_package_directory("xylosim", PINS, _install_package))


def run_in_xylosim(program: Program, inputs: np.ndarray) -> np.ndarray:
    """The states of all neurons, as `Engine.run` records them."""
    environment, layout = get_xylosim_environment(), program.layout
    with TemporaryDirectory(prefix="xylosim-") as directory:
        paths = [Path(directory, name) for name in ("specification.npz", "inputs.npy", "trace.npy")]
        write_specification(program, paths[0])
        np.save(paths[1], np.pad(inputs, ((0, 0), (layout.lead_steps, layout.latency), (0, 0))))
        run_script("xylosim", [RUNNER, paths[0], "--trace", *paths[1:]], environment)
        return np.load(paths[2])[:, layout.lead_steps :]


def _install_package(directory: Path) -> None:
    """It has no wheel for this Python, so pip builds it with a C++ compiler."""
    run_pip_install("xylosim", directory, PINS, os.environ | dict.fromkeys(("CFLAGS", "CXXFLAGS"), COMPILER_FLAGS))
