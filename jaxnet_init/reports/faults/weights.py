"""Faults of parameters: those that cannot learn, those that are copies, and unsuitable rates."""

import collections
import itertools
import posixpath
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from jaxnet_init.base.errors import listing
from jaxnet_init.base.shards import fetch
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.reports.faults import remedies
from jaxnet_init.reports.faults.evidence import Evidence, Fault

_SLOWEST, _FASTEST = 1e-4, 1e-1  # an update over its weights
_SAMPLED_INPUTS = 16


def faults(evidence: Evidence) -> Iterator[Fault]:
    """Those that the statistics show."""
    for layer, group in itertools.groupby(evidence.rows.unused, posixpath.dirname):
        paths = list(group)
        path = layer if layer and len(paths) > 1 else paths[0]
        said = "cannot reach an output, and so cannot learn."
        yield Fault(
            "unused", path, (), listing(paths), said, "Use it or remove it.", -1, is_own=True
        )
    yield from _zero_pairs(evidence)
    if "update_ratio" in evidence.params:
        yield from _rates(evidence)


def _zero_pairs(evidence: Evidence) -> Iterator[Fault]:
    """Two factors of zeros keep each other from a gradient. One alone gets one, or soon will."""
    rows, grads = evidence.rows.layers, evidence.params["grad_mean_abs"]
    groups = collections.defaultdict[object, list[int]](list)
    for i, row in enumerate(rows):
        groups[i].append(i)
        groups[row.branch] += [i] * (row.branch is not None)
    for group in groups.values():
        zeros = [at for i in group for at in rows[i].factors if not evidence.params["mean_abs"][at]]
        by_path = {evidence.rows.params[at].path: at for at in zeros}
        if (
            len(by_path) > 1
            and not grads[zeros].any()
            and evidence.layers["grad_mean_abs"][group[-1]]
        ):
            first, second, *_ = by_path.values()
            said = (
                f"is all zeros, as is {evidence.rows.params[second].label}, so neither can learn."
            )
            remedy = remedies.for_param(evidence.rows.params[first].label)
            yield evidence.at_param("dead", first, said, remedy)


def _rates(evidence: Evidence) -> Iterator[Fault]:
    for at, ratio in enumerate(evidence.params["update_ratio"]):
        # A kernel that starts at zero is made of its first updates.
        is_fast = ratio > _FASTEST and evidence.gains[at] > 0.2
        if evidence.facts(at).role == "weight" and (is_fast or 0 < ratio < _SLOWEST):
            said = f"changes by {ratio:.2g} of its size in one step."
            remedy = (
                f"Divide its rate by {ratio / 1e-2:.2g}."
                if is_fast
                else f"Unless the schedule is near an end, multiply its rate by {1e-3 / ratio:.2g}."
            )
            yield evidence.at_param("rate", at, said, remedy)


def copies(
    evidence: Evidence, values: Mapping[str, Array], grads: Mapping[str, Array]
) -> Iterator[Fault]:
    """Kernels that are equal, and units that are. Only a few rows of a sound kernel are fetched."""
    rows, params = evidence.rows.params, evidence.params

    def sliced(arrays: Mapping[str, Array], at: int) -> Array:
        index = dict(zip(evidence.facts(at).stack_axes, rows[at].slice, strict=True))
        array = arrays[rows[at].path]
        return (
            array[*(index.get(axis, slice(None)) for axis in range(array.ndim))] if index else array
        )

    alike = collections.defaultdict[object, list[int]](list)
    for at in range(len(rows)):
        facts, size, spread = evidence.facts(at), params["mean_abs"][at], params["std"][at]
        if facts.role != "weight" or facts.frozen or not facts.usual or not 0 < size < np.inf:
            continue
        if params["grad_mean_abs"][at] and spread:
            alike[size, spread, values[rows[at].path].shape].append(at)
        if not facts.unit_axes:
            continue
        units, kinds = _distinct(sliced(values, at), facts.unit_axes, _SAMPLED_INPUTS)
        if units < 2 or 2 * kinds > units:
            continue
        # Copies are made on purpose too, where their gradients set them apart.
        kinds = _distinct(sliced(values, at), facts.unit_axes)[1]
        if kinds == 1 or 2 * max(kinds, _distinct(sliced(grads, at), facts.unit_axes)[1]) <= units:
            said = (
                f"has {units} units, but only {kinds} that {'differs' if kinds == 1 else 'differ'}."
            )
            yield evidence.at_param("copies", at, said, remedies.for_param(rows[at].label))
    for first, at in (pair for group in alike.values() for pair in itertools.pairwise(group)):
        a, b = sliced(values, first), sliced(values, at)
        # An identity is mostly zeros, and is the same in every layer on purpose.
        if fetch((a == b).all() & (2 * (a == 0).sum() < a.size)):
            said = f"equals {rows[first].label}."
            yield evidence.at_param("copies", at, said, "Draw each kernel with a key of its own.")


def _distinct(kernel: Array, unit_axes: Shape, most: int | None = None) -> tuple[int, int]:
    """How many units are not zeros, and how many of those differ, by `most` of their inputs."""
    others = [axis for axis in range(kernel.ndim) if axis not in unit_axes]
    if most and others:
        longest = max(others, key=kernel.shape.__getitem__)
        cuts = {axis: slice(most if axis == longest else 1) for axis in others}
        kernel = kernel[*(cuts.get(axis, slice(None)) for axis in range(kernel.ndim))]
    array = np.asarray(fetch(kernel) if isinstance(kernel, jax.Array) else kernel)
    by_unit = np.moveaxis(array, others, range(len(others)))
    columns = by_unit.reshape(np.prod(by_unit.shape[: len(others)], dtype=int), -1).astype(
        complex if np.iscomplexobj(array) else float
    )
    mixed = np.sqrt(np.arange(2, len(columns) + 2) + np.pi) @ columns
    return int(np.count_nonzero(mixed)), len(np.unique(mixed[mixed != 0].astype(np.complex64)))
