"""A spec's parameters in the tree that a training loop holds, which may have more besides."""

from collections.abc import Callable

import jax
lazy import optax

from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import is_collection, join
from jaxnet_init.core.trees import find_in, is_box, leaf_paths, map_by_path

_NO_PARAMETER = Param((), frozen=True)


def table_in(outline: Outline, tree: PyTree, name: str) -> Table:
    """The spec's Params by their paths in a tree that holds them, for the call of this name."""

    def is_hidden(node: PyTree) -> bool:  # as frozen parameters are, inside `optimizer`
        return isinstance(node, optax.MaskedNode)

    tree = jax.tree.map(lambda node: ... if is_hidden(node) else node, tree, is_leaf=is_hidden)
    table, spare = outline.params, outline.spare
    paths = leaf_paths(tree)
    if outline.models and not any(path.startswith("params/") for path in paths):
        # A Linen model is trained on that one collection.
        table = {path.removeprefix("params/"): param for path, param in table.items()}
    with located(name):
        is_whole = not is_collection(outline.root.unwrapped.spec)
        prefix = find_in(tree, table, spare, is_whole=is_whole)
    table = dict.fromkeys(spare, _NO_PARAMETER) | table
    return {join(prefix, path): param for path, param in table.items()}


def like_params(tree: PyTree, choose: Callable[[str], object]) -> PyTree:
    """A choice in place of each array, or of its box, so that Optax masks the two together."""
    return map_by_path(
        lambda path, _: choose(path), jax.tree.map(lambda _: 0, tree, is_leaf=is_box)
    )
