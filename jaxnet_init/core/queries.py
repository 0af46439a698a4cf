"""Questions about a spec. None of them allocates an array."""

from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.errors import suggest
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.spec import Spec


def describe(spec: Spec, *, dtype: DTypeLike | None = None) -> dict[str, Param]:
    """Return `{path: Param}` in declaration order, as `init` with this `dtype` would draw them.

    Args:
        spec: any spec.
        dtype: as for `init`.

    >>> kernel = jx.describe(jx.Sequential(jx.Dense(4, 2)))["dense_0/kernel"]
    >>> kernel.shape, kernel.fan_in, kernel.init
    ((4, 2), 4.0, lecun_normal())
    """
    return resolve(Outline(spec, "named").params, dtype)


def resolve(table: Table, dtype: DTypeLike | None) -> Table:
    """Fill in what the table's Params leave open."""
    dtype = checks.optional(checks.dtype)(dtype, "dtype")
    table = {path: param.resolved(dtype) for path, param in table.items()}
    return {
        path: p if p._factors is None else p._unchecked(init=p._factors.fitted(p))
        for path, p in table.items()
    }


def num_params(spec: Spec) -> int:
    """Count the parameters' elements, frozen ones included.

    Args:
        spec: any spec.

    >>> jx.num_params([jx.Dense(4, 2), jx.Frozen(jx.Dense(2, 1))])
    13
    """
    return sum(param.size for param in Outline.of(spec).params.values())


def param_keys(spec: Spec) -> list[str]:
    """List the paths of all parameters, in declaration order.

    Args:
        spec: any spec.
    """
    return list(Outline.of(spec).params)


def weight_keys(spec: Spec) -> list[str]:
    """List the paths of the weights and embeddings.

    Args:
        spec: any spec.
    """
    return [path for path, param in Outline.of(spec).params.items() if param.role in WEIGHT_ROLES]


def bias_keys(spec: Spec) -> list[str]:
    """List the paths of the biases.

    Args:
        spec: any spec.
    """
    return [path for path, param in Outline.of(spec).params.items() if param.role == "bias"]


def is_weight(spec: Spec, path: str) -> bool:
    """Whether the parameter at `path` is a weight or an embedding. An unknown path is an error.

    Args:
        spec: any spec.
        path: one of the paths of `param_keys`.
    """
    return _role(spec, path) in WEIGHT_ROLES


def is_bias(spec: Spec, path: str) -> bool:
    """Whether the parameter at `path` is a bias. An unknown path is an error.

    Args:
        spec: any spec.
        path: one of the paths of `param_keys`.
    """
    return _role(spec, path) == "bias"


def _role(spec: Spec, path: str) -> str:
    params = Outline.of(spec).params
    if not isinstance(path, str) or path not in params:
        raise ValueError(f"no parameter has the path {checks.brief(path)}; {suggest(path, params)}")
    return params[path].role
