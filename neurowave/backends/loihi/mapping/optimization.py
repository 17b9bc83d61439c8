"""Chooses the populations' splits that minimize an objective, such as a scenario's energy.

The slowest core sets a segment's time, so more cores shorten the time for which static and idle power are drawn, but
they add traffic and may take more chips. The candidate splits do not depend on the chip's limits, which only exclude
some of them. So a tighter limit cannot lead to a mapping with a lower cost.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from neurowave.backends.base import MappingObjective
from neurowave.backends.loihi.mapping.cores import count_cores, map_to_cores
from neurowave.backends.loihi.mapping.split_costs import SplitCosts, estimate_split_costs
from neurowave.backends.loihi.program import Program
from neurowave.errors import DoesNotFit
from neurowave.graph.counts import Counts
from neurowave.graph.hardware import Chip
from neurowave.graph.shapes import Shape

MAX_ATTEMPTS = 8
UNRESTRICTED_ATTEMPTS = 2  # after these, a population whose split fails may only subdivide its packed split
# The traffic that one core less is worth, as fractions of the dynamic energy. The best of the results is taken.
CORE_VALUES = 1e-1, 1e-3, 1e-5
BUCKETS_PER_OCTAVE = 64  # of the core counts that are kept when segments are combined

Candidates = dict[str, dict[str, SplitCosts]]  # by segment, then population


class _Frontier(NamedTuple):
    """Mappings that trade cores and traffic for time. Each array has a row for each mapping."""

    core_counts: np.ndarray
    busy_ns: np.ndarray
    mesh_pj: np.ndarray
    crossing_pj: np.ndarray
    choices: np.ndarray  # for each population, a row of its `SplitCosts`


def optimize_mapping(
    packed: Mapping[str, Program], chip: Chip, counts: Counts, objective: MappingObjective
) -> dict[str, Program]:
    """Return the `packed` programs, by segment, on the cores that minimize `objective` for `counts.activity`.

    Only the chosen splits are checked against the chip's limits. Any that fails is excluded, and the search repeats.
    After `MAX_ATTEMPTS`, the result is the cheapest of the mappings in which failed splits were replaced.
    """
    candidates: Candidates = {
        segment: {
            name: estimate_split_costs(program, name, counts.activity[segment], counts.layers[name].steps, chip)
            for name in program.cores
        }
        for segment, program in packed.items()
    }
    dynamic_pj = counts.sops * chip.energy_per_sop.value + counts.neuron_updates * chip.energy_per_update.value
    best, mapped_programs = dict(packed), dict[tuple[object, ...], Program]()
    for attempt in range(MAX_ATTEMPTS):
        frontier = _create_frontier(candidates, objective, dynamic_pj)
        if attempt == 0:
            best_costs = _compute_mapping_costs(frontier, int(frontier.core_counts.argmin()), packed, chip, objective)
        row = int(np.lexsort([frontier.core_counts, *reversed(_compute_costs(frontier, chip, objective))])[0])
        splits, programs = _select_splits(candidates, frontier.choices[row]), {}
        for segment, program in packed.items():
            key = segment, *splits[segment].values()
            with suppress(DoesNotFit):  # a neuron has too many output axons, as its targets are split too finely
                programs[segment] = mapped_programs[key] = mapped_programs.get(key) or _apply_splits(
                    program, chip, splits[segment]
                )
            for name, split in splits[segment].items():
                repaired = programs[segment].cores[name].split if segment in programs else None
                candidates[segment][name] = _exclude_splits(
                    candidates[segment][name], split, program.cores[name].split, repaired, attempt
                )
        if programs.keys() == packed.keys():
            if all(programs[key].cores[name].split == split for key in splits for name, split in splits[key].items()):
                return programs
            if (costs := _compute_mapping_costs(frontier, row, programs, chip, objective)) < best_costs:
                best, best_costs = programs, costs
    return best


def _apply_splits(packed: Program, chip: Chip, splits: dict[str, Shape]) -> Program:
    """Any split that does not fit is replaced by one with more blocks."""
    is_unchanged = all(packed.cores[name].split == split for name, split in splits.items())
    return packed if is_unchanged else map_to_cores(packed, chip, splits)


def _exclude_splits(
    costs: SplitCosts, chosen: Shape, packed: Shape, repaired: Shape | None, attempt: int
) -> SplitCosts:
    """Exclude the splits that would fail as `chosen` did. `repaired` replaced it, and is None if its segment failed."""
    block_counts = costs.splits.prod(axis=1)
    if repaired is None:
        is_kept = block_counts <= max(prod(chosen) / 2, block_counts.min())
    elif repaired == chosen:
        return costs
    elif np.greater_equal(chosen, packed).all():  # only its output axons can have grown
        is_kept = block_counts >= prod(repaired)
    else:
        is_kept = (costs.splits >= packed).all(axis=1)
        if attempt < UNRESTRICTED_ATTEMPTS:
            is_kept |= (costs.splits > chosen).any(axis=1)
    return costs.select_rows(is_kept) if is_kept.any() else costs


def _create_frontier(candidates: Candidates, objective: MappingObjective, dynamic_pj: float) -> _Frontier:
    combine = partial(_combine_frontiers, np.maximum if objective.is_pipelined else np.add)
    frontiers = [
        reduce(combine, (_find_frontier(list(x.values()), fraction * dynamic_pj + 1) for x in candidates.values()))
        for fraction in CORE_VALUES
    ]
    return _Frontier(*map(np.concatenate, zip(*frontiers, strict=True)))


def _select_splits(candidates: Candidates, rows: np.ndarray) -> dict[str, dict[str, Shape]]:
    choices = iter(rows)
    return {
        segment: {name: tuple(costs.splits[next(choices)].tolist()) for name, costs in populations.items()}
        for segment, populations in candidates.items()
    }


def _find_frontier(populations: list[SplitCosts], core_pj: float) -> _Frontier:
    """For each limit on a segment's time, each population takes the cheapest split that meets it."""
    staircases = []
    for costs in populations:
        prices = costs.core_counts * core_pj + costs.mesh_pj
        order = np.lexsort((prices, costs.busy_ns))
        staircases.append(order[np.diff(np.minimum.accumulate(prices[order]), prepend=np.inf) < 0])
    times = [costs.busy_ns[rows] for costs, rows in zip(populations, staircases, strict=True)]
    limits = np.unique(np.concatenate(times).clip(max(x[0] for x in times)))
    choices = [rows[np.searchsorted(x, limits, "right") - 1] for rows, x in zip(staircases, times, strict=True)]
    _, core_counts, _, mesh_pj, crossing_pj = zip(*map(SplitCosts.select_rows, populations, choices), strict=True)
    totals = np.sum(core_counts, axis=0), limits, np.sum(mesh_pj, axis=0), np.sum(crossing_pj, axis=0)
    return _Frontier(*totals, np.stack(choices, axis=1))


def _combine_frontiers(combine_times: np.ufunc, first: _Frontier, second: _Frontier) -> _Frontier:
    first, second = (_Frontier(*(x[_prune_rows(y.core_counts, y.busy_ns)] for x in y)) for y in (first, second))
    core_counts = np.add.outer(first.core_counts, second.core_counts).ravel()
    busy_ns = combine_times.outer(first.busy_ns, second.busy_ns).ravel()
    rows = _prune_rows(core_counts, busy_ns)
    i, j = np.divmod(rows, len(second.core_counts))
    return _Frontier(
        core_counts[rows],
        busy_ns[rows],
        first.mesh_pj[i] + second.mesh_pj[j],
        first.crossing_pj[i] + second.crossing_pj[j],
        np.hstack([first.choices[i], second.choices[j]]),
    )


def _prune_rows(core_counts: np.ndarray, busy_ns: np.ndarray) -> np.ndarray:
    """Return the smallest mapping, and the fastest in each bucket of core counts if no smaller one is as fast."""
    fastest_ns = np.full(core_counts.max() + 1, np.inf)
    np.minimum.at(fastest_ns, core_counts, busy_ns)
    is_faster = np.diff(np.minimum.accumulate(fastest_ns).clip(max=np.finfo(float).max), prepend=np.inf) < 0
    (rows,) = np.nonzero(is_faster[core_counts] & (busy_ns == fastest_ns[core_counts]))
    sizes, first_indices = np.unique(core_counts[rows], return_index=True)
    widths = np.maximum(2 ** np.ceil(np.log2(sizes)) / (2 * BUCKETS_PER_OCTAVE), 1)
    is_kept = np.diff(np.ceil(sizes / widths) * widths, append=np.inf) > 0
    is_kept[0] = True
    return rows[first_indices[is_kept]]


def _compute_costs(frontier: _Frontier, chip: Chip, objective: MappingObjective) -> list[np.ndarray]:
    chip_counts = chip.count_chips(frontier.core_counts)
    traffic_pj = frontier.mesh_pj + (chip_counts > 1) * frontier.crossing_pj
    return objective.compute_costs(chip_counts, frontier.busy_ns / 1e6, traffic_pj / 1e9)


def _compute_mapping_costs(
    frontier: _Frontier, row: int, programs: Mapping[str, Program], chip: Chip, objective: MappingObjective
) -> list[float]:
    """The costs of the time and traffic in `row`, on the cores of `programs`, which may take more chips."""
    mapping = _Frontier(*(x[[row]] for x in frontier))._replace(core_counts=np.array([count_cores(programs)]))
    return [float(cost[0]) for cost in _compute_costs(mapping, chip, objective)]
