"""A chip segment in floats, as a NIR file stores it.

Shapes are those of one step of one sample, in PyTorch's order. A node acts on the sum of its `inputs`.
"""

from collections import Counter
from dataclasses import dataclass
from math import prod

import numpy as np

from neurowave.graph.shapes import Pair, Shape
from neurowave.neurons.lif import LIF
from neurowave.neurons.model import NeuronModel


@dataclass(frozen=True)
class Source:
    """Values from the host: spikes of 0 or 1, or real numbers if `graded`."""

    shape: Shape
    graded: bool
    inputs: tuple[str, ...] = ()
    is_integer: bool = False  # its graded values are spike counts


@dataclass(frozen=True)
class Neurons:
    shape: Shape
    inputs: tuple[str, ...]
    model: NeuronModel
    parameters: dict[str, np.ndarray]  # in the model's order; each broadcasts to `shape`

    def has_same_dynamics(self, other: "Neurons", relative_tolerance: float) -> bool:
        """Whether the models are equal, and the parameters within `relative_tolerance`."""
        return self.model is other.model and all(
            np.allclose(values, other.parameters[name], rtol=relative_tolerance, atol=0)
            for name, values in self.parameters.items()
        )


@dataclass(frozen=True)
class Convolution:
    """PyTorch's `conv2d`, padded with zeros.

    Shapes of two axes, (channels, length), are feature maps of height 1, and those of one axis are single pixels.
    So this is also `conv1d` and `linear`, and with groups, pooling and batch norm.
    """

    shape: Shape
    inputs: tuple[str, ...]
    weight: np.ndarray  # (out channels, in channels / groups, height, width)
    bias: np.ndarray
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def is_pointwise(self) -> bool:
        return self.weight.shape[2:] == self.stride == (1, 1) and self.padding == (0, 0)

    @property
    def ungrouped_weight(self) -> np.ndarray:
        """The weight of the same convolution in one group."""
        return ungroup_weight(self.weight, self.groups)


@dataclass(frozen=True)
class Delay:
    """Its input of `steps` steps ago, and 0 before there is one. `steps` broadcasts to `shape`."""

    shape: Shape
    inputs: tuple[str, ...]
    steps: np.ndarray


@dataclass(frozen=True)
class Gather:
    """Moves values without changing them: flat element `i` is the input's flat element `index[i]`, or 0 for -1."""

    shape: Shape
    inputs: tuple[str, ...]
    index: np.ndarray


@dataclass(frozen=True)
class Sum:
    shape: Shape
    inputs: tuple[str, ...]


Node = Source | Neurons | Convolution | Delay | Gather | Sum


@dataclass(frozen=True)
class Graph:
    dt: float  # seconds a step
    nodes: dict[str, Node]  # in topological order, apart from a Delay's input, so every cycle has a Delay
    outputs: dict[str, str]  # the name that the host reads, and the node that it reads

    @property
    def sources(self) -> dict[str, Source]:
        return {name: node for name, node in self.nodes.items() if isinstance(node, Source)}

    def input_shape(self, node: Node) -> Shape:
        return self.nodes[node.inputs[0]].shape

    def prune_unused_nodes(self) -> "Graph":
        """A copy without the nodes that no output depends on. Sources are kept."""
        reachable, worklist = set(), list(self.outputs.values())
        while worklist:
            if (name := worklist.pop()) not in reachable:
                reachable.add(name)
                worklist += self.nodes[name].inputs
        nodes = {name: node for name, node in self.nodes.items() if name in reachable or isinstance(node, Source)}
        return Graph(self.dt, nodes, self.outputs)

    def count_consumers(self) -> Counter[str]:
        """How many times each node is read, by other nodes and by the host."""
        return Counter(name for node in self.nodes.values() for name in node.inputs) + Counter(self.outputs.values())


def to_chw_shape(shape: Shape) -> Shape:
    """(channels, height, width), as a `Convolution` sees a shape of one to three axes."""
    return (shape[0], *(1,) * (3 - len(shape)), *shape[1:])


def ungroup_weight(weight: np.ndarray, groups: int) -> np.ndarray:
    out_channels, in_channels, *kernel = weight.shape
    blocks = np.zeros((out_channels, groups, in_channels, *kernel), weight.dtype)
    blocks[np.arange(out_channels), np.arange(out_channels) // (out_channels // groups)] = weight
    return blocks.reshape(out_channels, -1, *kernel)


def create_threshold_neurons(shape: Shape, inputs: tuple[str, ...], threshold: np.ndarray) -> Neurons:
    """Stateless neurons, which spike where their input is above `threshold`."""
    v_reset = 2 * np.minimum(threshold, 0)  # it has no effect, and chips need it below the threshold
    values = *np.array([1.0, 1, 1, 0]), v_reset, threshold
    return Neurons(shape, inputs, LIF, dict(zip(LIF.parameter_names, map(np.asarray, values), strict=True)))


def create_reshape(shape: Shape, source: str) -> Gather:
    return Gather(shape, (source,), np.arange(prod(shape)))


def create_affine_nodes(name: str, source: str, shape: Shape, scale: np.ndarray, offset: np.ndarray) -> dict[str, Node]:
    """Nodes for `scale * x + offset`, the last of them called `name`. Both arrays broadcast to `shape`."""
    scale, offset = (np.broadcast_to(array, shape).reshape(shape[0], -1).astype(float) for array in (scale, offset))
    if len(shape) <= 3 and all(np.allclose(array, array[:, :1], rtol=1e-12, atol=0) for array in (scale, offset)):
        return {name: Convolution(shape, (source,), scale[:, :1, None, None], offset[:, 0], groups=shape[0])}
    column = (scale.size, 1, 1)  # each element as a channel of its own
    return {
        f"{name}.column": create_reshape(column, source),
        **create_affine_nodes(
            f"{name}.scaled", f"{name}.column", column, scale.reshape(column), offset.reshape(column)
        ),
        name: create_reshape(shape, f"{name}.scaled"),
    }
