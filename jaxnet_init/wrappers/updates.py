"""Wrappers that say how parameters are updated. `optimizer` and `decay_mask` carry that out."""

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.values import leaf, static
from jaxnet_init.constraints import Constraint, as_constraint
from jaxnet_init.core.param import WEIGHT_ROLES, Param, as_roles
from jaxnet_init.wrappers.selective import Selective


class Constrained(Selective):
    """Project the weights and embeddings, or the parameters of `roles`, after each update.

    Inner constraints apply before outer ones.

    Attributes:
        constraint: one of `jx.constraints`, or a function from one slice's array to another.
        roles: the roles of the parameters that are projected.

    >>> spec = jx.Constrained(jx.Dense(4, 2), jx.constraints.max_norm(3))
    >>> jx.describe(spec)["kernel"].constraints
    (max_norm(3.0),)
    """

    constraint: Constraint = leaf(check=as_constraint)
    roles: tuple[str, ...] = static(default=WEIGHT_ROLES, check=as_roles, kw_only=True)

    def _changed(self, param: Param) -> Param:
        if param.role not in self.roles:
            return param
        return param.replace(constraints=(*param.constraints, self.constraint))


class Scaled(Selective):
    """Multiply a spec's learning rate by `lr`, and with `decay=False` keep weight decay off it.

    Nested factors multiply, and decay stays off once any wrapper turns it off.

    Attributes:
        lr: the factor on the updates.
        decay: whether weight decay may apply.

    >>> jx.describe(jx.Scaled(jx.Scaled(jx.Dense(4, 2), lr=0.5), lr=0.5))["bias"].lr
    0.25
    """

    lr: Scalar = leaf(default=1.0, check=checks.non_negative, kw_only=True)
    decay: bool = static(default=True, check=checks.flag, kw_only=True)

    def _changed(self, param: Param) -> Param:
        lr = self.lr if param.lr is None else self.lr * param.lr
        return param.replace(lr=lr, decay=self.decay and param.decay)
