"""From a spec's parameters to what the model under its wrappers takes."""

from collections.abc import Mapping

import jax

from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.initialize import init_state
from jaxnet_init.core.node import Node
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import is_collection, join, rebuild
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.trees import read, read_state, subtree


def merge(spec: Spec, params: PyTree, state: PyTree = None) -> PyTree:
    """Return what the model under the spec's wrappers takes, with derived parameters worked out.

    For an adopted model that is its own form, with its containers, boxes and shardings. For a spec
    of this library's layers, it is the parameters of that spec without its wrappers.

    Args:
        spec: any spec.
        params: its parameters.
        state: its running statistics. They default to those in `params`, if that is a model's own
            form, and else to those of `init_state`.

    >>> layers = jx.Residual(jx.Dense(2, 2, use_bias=False), jx.Dense(2, 2, use_bias=False))
    >>> spec = jx.Tied(layers, "shortcut/kernel", to="body/kernel")
    >>> params = jx.init(spec, jax.random.key(0))
    >>> list(params), list(jx.merge(spec, params))
    (['body'], ['body', 'shortcut'])
    """
    outline = Outline.of(spec)
    with located("merge"):
        stored = read(params, outline.params, "params", outline.spare)
        statistics = read_state(params, state, outline.statistics)
        if statistics is None:
            statistics = read(init_state(spec), outline.statistics, "state")
        return _merged(outline.root, outline.derive(stored | statistics), params)


def _merged(node: Node, arrays: Mapping[str, jax.Array], given: PyTree) -> PyTree:
    node, spec = node.unwrapped, node.unwrapped.spec
    if isinstance(spec, Param):
        return {} if spec.role == "statistic" else arrays[node.path]
    if isinstance(spec, Foreign):
        own = {path: arrays[join(node.path, path)] for path in node.table}
        return spec.own_form(own, subtree(given, node.path))
    parts = {name: _merged(child, arrays, given) for name, child in node.children.items()}
    if is_collection(spec):
        return rebuild(spec, list(parts.values()))
    return {name: part for name, part in parts.items() if type(part) is not dict or part}
