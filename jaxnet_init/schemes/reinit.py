"""Rules and presets for a model that is not a spec."""

from collections.abc import Callable

import jax

from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.initialize import draw_table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.queries import resolve
from jaxnet_init.graph.adopt import adopt
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.initializers.given import original
from jaxnet_init.presets.with_init import Rules, WithInit
from jaxnet_init.random.keys import as_key


def reinit(
    fn: Callable[..., PyTree], params: PyTree, key: jax.Array, *args: PyTree, rules: Rules
) -> PyTree:
    """Return `params` with what the rules match drawn again, by the fans that `adopt` reads.

    Each array is drawn with `key_for(key, path)`, and keeps its dtype, box and sharding. A preset
    keeps what the model set on purpose, such as norms, time constants and a last layer of zeros.

    Args:
        fn: the forward pass, `fn(params, *args)`. It is traced, not run.
        params: any pytree, a whole NNX or Equinox model too.
        key: a PRNG key.
        args: example inputs.
        rules: a preset, or `{selector: initializer or preset}`, as for `WithInit`.

    >>> params, x = {"w": jnp.zeros((500, 8))}, jnp.ones(8)
    >>> forward = lambda params, x: params["w"] @ x
    >>> new = jx.reinit(forward, params, jax.random.key(0), x, rules=jx.presets.he())
    >>> round(float(new["w"].std()), 1)
    0.5
    """
    with located("reinit", instead_of=("adopt", "WithInit")):
        key, model = as_key(key), adopt(fn, params, *args)
        table = resolve(Outline(WithInit(model, rules), "loaded").params, None)
    chosen = {path: param for path, param in table.items() if not isinstance(param.init, original)}
    return model.source.form.filled(arrays_in(params) | draw_table(chosen, key, {}))
