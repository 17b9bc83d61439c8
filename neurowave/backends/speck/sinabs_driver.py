"""Writes a program as a NIR graph that `sinabs.from_nir` reads, and runs that in Sinabs, in a child process."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import nir
import numpy as np

from neurowave.backends.base import Arrays
from neurowave.backends.speck.program import Program
from neurowave.formats.hdf5 import create_hdf5
from neurowave.utils.package_directory import (
    create_child_environment,
    get_package_directory,
    run_pip_install,
    run_script,
)

SINABS_SUFFIX = ".sinabs.nir"
RUNNER = Path(str(files("neurowave.runners") / "speck_runner.py"))
# Without their dependencies: PyTorch and nir are neurowave's own, and Samna is needed only for a board.
PINS = ("sinabs==3.1.3", "nirtorch==2.6", "pbr==7.1.3")


def write_sinabs_graph(program: Program, path: Path) -> None:
    """Nodes are named by position: `input_0`, `pool_0_0`, `conv_0_0`, `neurons_0`, `output_0`.

    Each route is a convolution of its own. An IF node's metadata holds what NIR lacks.
    """
    layout = program.layout
    names = {name: f"input_{index}" for index, name in enumerate(layout.inputs)}
    nodes: dict[str, nir.NIRNode] = {names[name]: nir.Input(np.array(x)) for name, x in layout.inputs.items()}
    edges = []
    for index, (name, core) in enumerate(layout.cores.items()):
        names[name] = f"neurons_{index}"
        for route_index, route in enumerate(core.routes):
            source, suffix = names[route.source], f"{index}_{route_index}"
            if route.pooling > 1:
                nodes[f"pool_{suffix}"] = nir.SumPool2d(*np.full((2, 2), route.pooling), np.zeros(2, int))
                edges.append((source, source := f"pool_{suffix}"))
            weight, bias = program.get_route_weight(name, route), program.biases[name] * (route_index == 0)
            nodes[f"conv_{suffix}"] = nir.Conv2d(
                core.input_shape[1:],
                weight.astype(np.float32),
                core.stride,
                core.padding,
                1,
                1,
                bias.astype(np.float32),
            )
            edges += [(source, f"conv_{suffix}"), (f"conv_{suffix}", names[name])]
        metadata = {"min_v_mem": core.v_min, "resets_to_zero": int(core.resets_to_zero), "core": core.index}
        ones = np.ones(core.shape, np.float32)
        nodes[names[name]] = nir.IF(ones, core.threshold * ones, metadata=metadata)
    for index, name in enumerate(layout.outputs.values()):
        nodes[f"output_{index}"] = nir.Output(np.array(layout.cores[name].shape))
        edges.append((names[name], f"output_{index}"))
    with create_hdf5(path) as buffer:
        nir.write(buffer, nir.NIRGraph(nodes, edges, type_check=False), compression_opts=1)


def run_in_sinabs(program: Program, graph_path: Path, inputs: Arrays, names: Sequence[str]) -> Arrays:
    """The spikes of the cores in `names`. `inputs` are in the order of the host's tensors."""
    package_directory = get_package_directory(
        "Sinabs", PINS, lambda directory: run_pip_install("Sinabs", directory, ["--only-binary=:all:", *PINS])
    )
    nodes = [f"neurons_{list(program.layout.cores).index(name)}" for name in names]
    with TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "inputs.npz"), Path(directory, "outputs.npz")
        arrays = (inputs[name].take(program.input_indices[name].ravel(), 2) for name in program.layout.inputs)
        np.savez(input_path, allow_pickle=False, **{f"input_{index}": x for index, x in enumerate(arrays)})
        arguments = [RUNNER, graph_path.resolve(), "--input", input_path, "--out", output_path, "--nodes", *nodes]
        run_script("Sinabs", list(map(str, arguments)), create_child_environment(package_directory))
        with np.load(output_path) as file:
            return {name: file[f"output_{index}"] for index, name in enumerate(names)}
