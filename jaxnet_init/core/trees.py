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
    if type(tree) is dict and not (tree or table):
        return {}
    found = dict(_leaves(tree, "", 0))
    _check_fit(found, table, name)
    return {path: found[path] for path in table}


def _check_fit(found: dict[str, Any], table: Mapping[str, Param], name: str) -> None:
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


def map_by_path(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map`, with each leaf's path as the first argument."""
    paths = iter(leaf_paths(tree))
    return jax.tree.map(lambda *leaves: function(next(paths), *leaves), tree, *others)


def find_in(tree: Any, table: Mapping[str, Param], *, is_whole: bool) -> dict[str, Param]:
    """The table under the paths that it has in a larger tree, whose arrays may be stacked.

    `is_whole` says that nothing else lies beside the table's own arrays, under their prefix. An
    ellipsis in the tree fits any shape.
    """
    arrays = dict(zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True))

    def fits(prefix: str) -> bool:
        for path, param in table.items():
            array = arrays.get(join(prefix, path))
            shape = param.shape if array is ... else getattr(array, "shape", None)
            if shape is None or shape[max(len(shape) - len(param.shape), 0) :] != param.shape:
                return False
        inside = (path for path in arrays if not prefix or f"{path}/".startswith(f"{prefix}/"))
        return not (is_whole and table) or sum(1 for _ in inside) == len(table)

    first = next(iter(table), "")
    ends = (path for path in arrays if path.endswith(f"/{first}"))
    prefixes = [""] if fits("") else [*filter(fits, (end[: -len(first) - 1] for end in ends))]
    if len(prefixes) > 1:
        raise ValueError(
            f"the spec fits the tree at {listing(prefixes)}; "
            f"say where with a dict of specs, as in {{{prefixes[0].split('/')[-1]!r}: spec}}"
        )
    if not prefixes:
        _check_fit(arrays, table, "the tree")
    return {join(prefixes[0], path): param for path, param in table.items()}


def leaf_paths(tree: Any) -> list[str]:
    """The path of each leaf of any pytree. Flax's boxes around arrays add no level."""
    return [
        jax.tree_util.keystr((*outer, *inner), simple=True, separator="/")
        for outer, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for inner in (_inside_box(node) if is_box(node) else [()])
    ]


def is_box(node: Any) -> bool:
    """Whether it is Linen's metadata around an array, or an NNX variable."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def _inside_box(box: Any) -> list[tuple[Any, ...]]:
    return [keys[1:] for keys, _ in jax.tree.leaves_with_path(box)]


def _leaves(tree: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, jax.Array) or not is_collection(tree):
        yield path, jax.tree.leaves(tree)[0] if is_box(tree) else tree
        return
    check_nesting(depth)
    for name, item in items_of(tree).items():
        yield from _leaves(item, join(path, name), depth + 1)
