"""A model in its own library's form: which leaves are parameters, and how to put it together."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays, Skeleton
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.paths import join
from jaxnet_init.core.trees import is_box, leaf_paths

# "unmarked" is an array of floats in a tree whose library does not say what it is.
type Kind = Literal["parameter", "unmarked", "statistic", "other"]


def _classes(module: str, *names: str) -> tuple[type, ...]:
    """A model cannot hold the classes of a library that was never imported."""
    return tuple(getattr(sys.modules[module], name) for name in names if module in sys.modules)


def check_function(fn: object) -> None:
    """Refuse what is not a forward pass."""
    if hasattr(fn, "init") and hasattr(fn, "apply"):
        raise TypeError(f"fn is the model {type(fn).__name__} itself; pass model.apply")
    if isinstance(fn, _classes("flax.nnx", "Module")):
        raise TypeError(
            f"fn is the model {type(fn).__name__} itself; "
            "pass lambda model, x: model(x), and the model as its parameters"
        )
    if not callable(fn):
        raise TypeError(f"fn is {checks.brief(fn)}; pass a function of (params, *inputs)")


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """A model without its arrays.

    Attributes:
        kinds: by the path of each array, in order, what it is.
        keys: JAX's own path of every leaf, which tells this form from plain dicts.
        aliases: for an NNX variable that the model holds twice, the path where it comes first.
        is_mutable: whether a call may change it in place, as in NNX.
    """

    skeleton: Skeleton
    kinds: Mapping[str, Kind]
    keys: Sequence[jax.tree_util.KeyPath]
    leaf_paths: Sequence[str]
    aliases: Mapping[str, str]
    is_mutable: bool

    @classmethod
    def of(cls, model: PyTree) -> tuple[Self, dict[str, jax.Array]]:
        """The form, and the arrays by path."""
        split, paths, all_kinds = Arrays.of(model), leaf_paths(model), list(_kinds(model))
        arrays, kinds, aliases = {}, dict[str, Kind](), _aliases(model)
        for position, array in zip(split.skeleton.positions, split.arrays, strict=True):
            if (path := paths[position]) in arrays:
                raise ValueError(f"two leaves have the path {path!r}; rename one")
            kind, is_float = all_kinds[position], jnp.issubdtype(array.dtype, jnp.inexact)
            is_own = path not in aliases and (is_float or kind == "statistic")
            arrays[path], kinds[path] = array, kind if is_own else "other"
        if {"parameter", "unmarked"}.isdisjoint(kinds.values()):
            raise ValueError(
                f"params is {checks.brief(model)}, with no array of floats that is a parameter; "
                "pass the parameters second, and the inputs after them"
            )
        variables = _classes("flax.nnx", "Variable")
        is_mutable = any(isinstance(node, variables) for node in jax.tree.leaves(model, is_box))
        return cls(split.skeleton, kinds, _keys(model), paths, aliases, is_mutable), arrays

    def fits(self, tree: PyTree) -> bool:
        """Whether a tree has this form, whatever its flags."""
        return _keys(tree) == self.keys

    def filled(self, arrays: Mapping[str, jax.Array], like: PyTree = None) -> PyTree:
        """The model with these arrays, and with the flags of `like` if that is given."""
        skeleton = self.skeleton if like is None else Arrays.of(like).skeleton
        paths = [self.leaf_paths[position] for position in skeleton.positions]
        model = skeleton.filled([arrays[self.aliases.get(path, path)] for path in paths])
        if not self.aliases:
            return model
        at, structure = _boxes(model), jax.tree.structure(model, is_leaf=is_box)
        return jax.tree.unflatten(structure, [at[self.aliases.get(path, path)] for path in at])

    def state_in(self, output: PyTree) -> dict[str, jax.Array]:
        """By path, the new state in an output of `(y, new state)`, as Linen and Haiku give it."""
        if not (isinstance(output, tuple) and len(output) == 2) or hasattr(output[1], "shape"):
            return {}
        leaves = dict(zip(leaf_paths(output[1]), jax.tree.leaves(output[1]), strict=True))
        parts: dict[str, set[str]] = {}
        for path in self.kinds:
            top, _, rest = path.partition("/")
            parts.setdefault(top, set()).add(rest)
        # Exactly one whole entry of the tree, or else some of Linen's collections.
        tops = [top for top, rests in parts.items() if rests == leaves.keys()]
        if len(tops) == 1 < len(parts):
            found = {join(tops[0], path): array for path, array in leaves.items()}
        elif any(self.kinds[join("params", at)] == "parameter" for at in parts.get("params", ())):
            found = {path: array for path, array in leaves.items() if path in self.kinds}
        else:
            return {}
        return {
            path: array
            for path, array in found.items()
            if self.kinds[path] != "parameter" and not path.startswith("cache/")
        }

    def with_statistics(self, paths: Sequence[str]) -> Self:
        return dataclasses.replace(self, kinds={**self.kinds, **dict.fromkeys(paths, "statistic")})


def arrays_in(model: PyTree) -> dict[str, jax.Array]:
    """A tree's arrays, by path."""
    split, paths = Arrays.of(model), leaf_paths(model)
    return dict(zip((paths[at] for at in split.skeleton.positions), split.arrays, strict=True))


def in_inference(model: PyTree) -> PyTree:
    """A model of NNX or Equinox, which hold their own mode, with that set to inference."""
    modules = _classes("flax.nnx", "Module")
    for node in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, modules)):
        if isinstance(node, modules):
            node.eval()  # type: ignore[attr-defined]
    equinox = sys.modules.get("equinox")
    has_flags = any(path.endswith("inference") for path in leaf_paths(model))
    return equinox.nn.inference_mode(model) if equinox and has_flags else model


def write_back(model: PyTree, changed: Mapping[str, jax.Array]) -> None:
    """Set NNX variables, as calling the model itself would have."""
    for path, node in _boxes(model).items():
        if path in changed and isinstance(node, _classes("flax.nnx", "Variable")):
            node[...] = changed[path]  # type: ignore[index]


def _boxes(model: PyTree) -> dict[str, PyTree]:
    """The leaves by path, each still in its box."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=is_box)
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): node for keys, node in nodes}


def _keys(tree: PyTree) -> list[jax.tree_util.KeyPath]:
    return [keys for keys, _ in jax.tree.leaves_with_path(tree)]


def _aliases(model: PyTree) -> dict[str, str]:
    first: dict[int, str] = {}
    variables = _classes("flax.nnx", "Variable")
    shared = ((at, node) for at, node in _boxes(model).items() if isinstance(node, variables))
    return {at: source for at, node in shared if (source := first.setdefault(id(node), at)) != at}


def _kinds(tree: PyTree, default: Kind = "unmarked") -> Iterator[Kind]:
    """What its library calls each leaf."""
    nnx = _classes("flax.nnx", "Pytree", "Variable")
    state, index = (_classes("equinox.nn", name) for name in ("State", "StateIndex"))

    def is_linen(node: object) -> bool:
        is_mapping = isinstance(node, Mapping) and default == "unmarked"
        return is_mapping and isinstance(node.get("params"), Mapping)  # type: ignore[attr-defined]

    def is_marked(node: object) -> bool:
        return is_linen(node) or (node is not tree and isinstance(node, (*nnx, *state, *index)))

    if isinstance(tree, _classes("flax.nnx", "Param")):
        default = "parameter"
    elif isinstance(tree, (*_classes("flax.nnx", "BatchStat"), *state)):
        default = "statistic"
    elif isinstance(tree, (*nnx, *index)):
        default = "other"
    if is_linen(tree):
        collections: dict[str, Kind] = {"params": "parameter", "batch_stats": "statistic"}
        yield from (collections.get(path.partition("/")[0], "other") for path in leaf_paths(tree))
        return
    for node in jax.tree.leaves(tree, is_leaf=is_marked):
        yield from _kinds(node, default) if is_marked(node) else [default]
