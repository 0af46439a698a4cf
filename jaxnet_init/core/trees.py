"""Nested trees of arrays, read by path."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import check_nesting, is_collection, items_of, join


def read(tree: Any, table: Mapping[str, Param], name: str) -> dict[str, Any]:
    """Turn a tree into arrays by path, in the table's order, or say all that does not fit."""
    found = dict(_leaves(tree, "", 0))
    problems = []
    if missing := [path for path in table if path not in found]:
        problems.append(f"lacks {listing(missing)}")
    if "" in found and "" not in table:
        problems.append(f"is {checks.brief(found.pop(''))}, not a tree of arrays")
    if extra := [path for path in found if path not in table]:
        problems.append(f"has no place for {listing(extra)}")
    misshapen = [
        f"has {checks.brief(found[path])} at {path!r}, where shape {param.shape} belongs"
        for path, param in table.items()
        if path in found and getattr(found[path], "shape", None) != param.shape
    ]
    if problems or misshapen:
        more = [f"has {len(misshapen) - 8} more wrong shapes"] if len(misshapen) > 8 else []
        raise ValueError(
            f"{name} does not fit the spec: it {'; '.join(problems + misshapen[:8] + more)}. "
            "Pass a tree made for this spec"
        )
    return {path: found[path] for path in table}


def map_by_path(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map`, with each leaf's path as the first argument."""
    leaves, structure = jax.tree.flatten(tree)
    numbered = jax.tree.unflatten(structure, range(len(leaves)))
    paths = {number: path for path, number in _leaves(numbered, "", 0)}
    return jax.tree.map(
        lambda number, *leaves: function(paths[number], *leaves), numbered, tree, *others
    )


def _leaves(tree: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, jax.Array) or not is_collection(tree):
        yield path, tree
        return
    check_nesting(depth)
    for name, item in items_of(tree).items():
        yield from _leaves(item, join(path, name), depth + 1)
