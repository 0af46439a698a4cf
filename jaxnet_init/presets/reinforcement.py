"""The start of an actor and a critic."""

import math
from collections.abc import Sequence

from jaxnet_init.base.errors import listing
from jaxnet_init.base.values import static
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.core.selectors import Where, as_selectors, select
from jaxnet_init.initializers import orthogonal
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.layers.recurrent import Recurrent
from jaxnet_init.presets.network import Network, is_kernel
from jaxnet_init.presets.protocol import Chooser, Preset

_HOW_TO_STATE = "say so, as in ppo(policy='actor/*', value='critic/*'), with () for one it lacks"


class ppo(Preset):
    """Orthogonal kernels and zero biases, with a policy that starts close to uniform.

    The gain is 0.01 for the policy's head, 1 for the value's head and for recurrent layers, and √2
    elsewhere, as in the usual implementations of PPO. A head is a last layer. If one head has
    several outputs and at most one other has a single output, those are the policy and the value.
    Any other model has to say which is which.

    Attributes:
        policy: a selector for the policy's heads, or several, or `()` if there are none. If it
            covers a whole tower, only the tower's heads count. None means all but the value's.
        value: the same for the value's heads.

    >>> heads = jx.Parallel(jx.Dense(8, 4, name="actor"), jx.Dense(8, 1, name="critic"))
    >>> table = jx.describe(jx.WithInit(heads, jx.presets.ppo()))
    >>> table["actor/kernel"].init, table["critic/kernel"].init
    (orthogonal(0.01), orthogonal())
    """

    policy: Where | None = static(default=None, check=as_selectors)
    value: Where | None = static(default=None, check=as_selectors)

    def chooser_for(self, network: Network) -> Chooser:
        policy, value = self._heads(network)
        if both := sorted({*policy} & {*value}):
            raise ValueError(f"policy and value both select {listing(both)}; keep them apart")
        gains = dict.fromkeys(policy, 0.01) | dict.fromkeys(value, 1.0)

        def choose(site: ParamInLayer) -> Initializer:
            if not is_kernel(site):
                return site.param.default
            hidden = 1.0 if isinstance(site.layer, Recurrent) else math.sqrt(2)
            return orthogonal(gains.get(site.path, hidden))

        return choose

    def _heads(self, network: Network) -> tuple[list[str], list[str]]:
        ends = network.wiring_apart.chain().last
        heads = [] if network.wiring.unclear else list(dict.fromkeys(ends))

        def stated(selectors: Sequence[select], name: str) -> list[str]:
            kernels = network.kernels(selectors, name)
            return [path for path in kernels if path in heads] or kernels

        policy, value = (
            None if where is None else stated(as_selectors(where, name), name)
            for name, where in (("policy", self.policy), ("value", self.value))
        )
        if policy is not None and value is not None:
            return policy, value
        if not (heads and network.has_clear_ends):
            kernels = [site.path for site in network.sites if is_kernel(site)]
            raise ValueError(
                f"ppo cannot tell which of {listing(kernels)} are the heads of the policy and of "
                f"the value; {_HOW_TO_STATE}"
            )
        if policy is not None:
            return policy, [path for path in heads if path not in policy]
        if value is not None:
            return [path for path in heads if path not in value], value
        value = [path for path in heads if network.table[path].fans()[1] == 1]
        policy = [path for path in heads if path not in value]
        if len(policy) != 1 or len(value) > 1:
            raise ValueError(
                f"ppo cannot tell which of the heads {listing(heads)} are the policy's and which "
                f"the value's; {_HOW_TO_STATE}"
            )
        return policy, value
