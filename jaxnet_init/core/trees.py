"""Nested trees of arrays, read by path."""

from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, suggest
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import check_nesting, is_collection, items_of, join


def read(
    tree: PyTree, table: Mapping[str, Param], name: str, spare: Container[str] = ()
) -> dict[str, jax.Array]:
    """Turn a tree into arrays by path, in the table's order, or say all that does not fit.

    The paths in `spare` may lie in the tree too, and are left out.
    """
    if type(tree) is dict and not (tree or table):
        return {}
    found = {path: leaf for path, leaf in _leaves(tree, "", 0) if path not in spare}
    _check_fit(found, table, name)
    return {path: found[path] for path in table}


def read_state(
    params: PyTree, state: PyTree, table: Mapping[str, Param]
) -> dict[str, jax.Array] | None:
    """The statistics in `state`, or else in a model's own form; None if neither has them."""
    if state is not None or not table:
        return read({} if state is None else state, table, "state")
    found = {path: leaf for path, leaf in _leaves(params, "", 0) if path in table}
    return read(found, table, "params") if found else None


def subtree(tree: PyTree, path: str) -> PyTree:
    """What nested dicts, lists and tuples hold at a path, or None."""
    for name in filter(None, path.split("/")):
        tree = items_of(tree).get(name) if is_collection(tree) else None
    return tree


def _check_fit(found: dict[str, Any], table: Mapping[str, Param], name: str) -> None:
    problems = []
    if missing := [path for path in table if path not in found]:
        problems.append(f"lacks {listing(missing)}")
    if "" in found and "" not in table:
        problems.append(f"is {checks.brief(found.pop(''))}, not a tree of arrays")
    if extra := [path for path in found if path not in table]:
        near = f" ({suggest(extra[0], missing)})" if missing else ""
        problems.append(f"has no place for {listing(extra)}{near}")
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


def by_path(tree: PyTree) -> dict[str, PyTree]:
    """A tree's leaves."""
    return dict(_leaves(tree, "", 0))


def map_by_path(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """`jax.tree.map`, with each leaf's path as the first argument."""
    paths = iter(leaf_paths(tree))
    return jax.tree.map(lambda *leaves: function(next(paths), *leaves), tree, *others)


def find_in(
    tree: PyTree, table: Mapping[str, Param], spare: Container[str], *, is_whole: bool
) -> str:
    """The prefix of the table's paths in a larger tree, whose arrays may be stacked.

    `is_whole` says that nothing else lies beside the table's own arrays and the `spare` ones, under
    their prefix. An ellipsis in the tree fits any shape.
    """
    arrays = dict(zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True))

    def fits(prefix: str) -> bool:
        for path, param in table.items():
            array = arrays.get(join(prefix, path))
            shape = param.shape if array is ... else getattr(array, "shape", None)
            if shape is None or shape[max(len(shape) - len(param.shape), 0) :] != param.shape:
                return False
        inside = (path for path in arrays if not prefix or f"{path}/".startswith(f"{prefix}/"))
        own = [path for path in inside if path[len(prefix) :].lstrip("/") not in spare]
        return not (is_whole and table) or len(own) == len(table)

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
    return prefixes[0]


def leaf_paths(tree: PyTree) -> list[str]:
    """The path of each leaf of any pytree. Flax's boxes around arrays add no level."""
    return [
        jax.tree_util.keystr((*outer, *inner), simple=True, separator="/")
        for outer, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for inner in (_inside_box(node) if is_box(node) else [()])
    ]


def is_box(node: PyTree) -> bool:
    """Whether it is Linen's metadata around an array, or an NNX variable."""
    return hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")


def _inside_box(box: Any) -> list[tuple[Any, ...]]:
    return [keys[1:] for keys, _ in jax.tree.leaves_with_path(box)]


def _leaves(tree: PyTree, path: str, depth: int) -> Iterator[tuple[str, PyTree]]:
    if isinstance(tree, jax.Ref):
        yield path, tree[...]
    elif isinstance(tree, jax.Array):
        yield path, tree
    elif isinstance(tree, list | tuple) and not hasattr(tree, "_fields"):
        yield from _leaves(dict(enumerate(tree)), path, depth)
    elif isinstance(tree, Mapping) and not is_box(tree):  # quicker than JAX's own paths
        check_nesting(depth)
        for name, item in tree.items():
            yield from _leaves(item, join(path, str(name)), depth + 1)
    elif jax.tree_util.all_leaves([tree]) or (tree is None and not path):
        yield path, tree
    else:
        for inner, leaf in zip(leaf_paths(tree), jax.tree.leaves(tree), strict=True):
            yield from _leaves(leaf, join(path, inner), depth + 1)
