"""The maximal update parametrisation."""

import collections
import functools
import math

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import walk
from jaxnet_init.core.param import Param
from jaxnet_init.core.selectors import SelectableTable
from jaxnet_init.core.spec import Spec, Wrapper, as_spec
from jaxnet_init.derived.kernels import Matrix
from jaxnet_init.graph.inferred import InferredParam
from jaxnet_init.presets.network import own_factor
from jaxnet_init.scale.anatomy import Anatomy
from jaxnet_init.scale.muon import hidden_matrices
from jaxnet_init.scale.pairing import pair
from jaxnet_init.scale.spreads import Factors


class MuP(Wrapper):
    """Start and train a spec so that the best learning rate of a smaller `base` holds for it.

    This is muP for width (Yang et al., 2022), and CompleteP for the count of residual blocks (Dey
    et al., 2025). It sets only first values and rates, which `jx.optimizer` applies. The forward
    pass stays as it is, and so does the weight decay of each step. Loaded values are not changed.

    Attributes:
        layer: the model to train.
        base: the same model at the size where it was tuned. An adopted one needs its values.
        optimizer: `"adam"`, `"sgd"`, or `"muon"` for Optax's Muon with `jx.muon_axes`.

    >>> mlp = lambda n: jx.Sequential(jx.Dense(8, n), jx.Dense(n, n), jx.Dense(n, 2))
    >>> table = jx.describe(jx.MuP(mlp(256), mlp(64)))
    >>> [table[f"dense_{index}/kernel"].lr for index in range(3)]
    [1.0, 0.25, 0.25]
    """

    base: Spec = leaf(check=as_spec)
    optimizer: str = static(
        default="adam", check=checks.one_of(("adam", "sgd", "muon")), kw_only=True
    )

    def check(self) -> None:
        walk(self)

    def edit(self, table: SelectableTable) -> Table:
        ours, base = Anatomy(table.node), Anatomy(walk(self.base))
        pairs = pair(ours, base)
        if unclear := [] if _is_same(ours, base) else ours.wiring.unclear:
            raise ValueError(
                f"{listing(unclear)} does not say how its parts are wired, so its branches and its "
                "attention cannot be found; give it a wire method, or adopt the model's function"
            )
        multipliers = _multipliers(ours, base, pairs)
        matrices = hidden_matrices(ours) if self.optimizer == "muon" else {}
        with_inits = functools.cache(lambda: walk(self.base, inits="named").table)
        edited = dict(table)
        for path, param in table.items():
            if param.role == "statistic" or not param.is_stored:
                continue
            with located(path or "Param"):
                if param._factors is not None:
                    raise ValueError("it is under two MuPs; keep the outer one only")
                spread, rate = self._by_width(param, base.table[pairs[path]], path in matrices)
            c = multipliers[path]
            rate *= c ** (2 if self.optimizer == "sgd" else 1)
            counterpart = functools.partial(lambda at: with_inits()[at], pairs[path])
            factors = Factors(spread * c, rate, c, counterpart)
            edited[path] = param._unchecked(
                lr=rate * (1 if param.lr is None else param.lr), _factors=factors
            )
        return edited

    def _by_width(self, param: Param, base: Param, is_for_muon: bool) -> tuple[float, float]:
        """The factors on the spread and on the rate."""
        inputs, outputs = _growth(param, base)
        spread = 1 / inputs if outputs == 1 else inputs**-0.5
        if is_for_muon:
            return spread, _muon_shortfall(Matrix.of(param)) / _muon_shortfall(Matrix.of(base))
        return spread, (outputs if self.optimizer == "sgd" else 1) / inputs


def _is_same(ours: Anatomy, base: Anatomy) -> bool:
    return [p.shape for p in ours.table.values()] == [p.shape for p in base.table.values()]


def _growth(param: Param, base: Param) -> tuple[float, float]:
    """Its fans over the base's. A table, a bias and a scale count as layers with fixed inputs."""
    if param.slice_shape == base.slice_shape:
        return 1.0, 1.0
    (own_in, own_out), (their_in, their_out) = param.fans(), base.fans()
    has_fans = own_in and own_out and their_in and their_out
    feeds_no_product = isinstance(param, InferredParam) and param.is_by_design and not param.like
    if param.role in ("bias", "scale") or (feeds_no_product and not has_fans):
        return 1.0, math.prod(param.slice_shape) / math.prod(base.slice_shape)
    if own_in and own_out and their_in and their_out:
        return own_in / their_in if param.role == "weight" else 1.0, own_out / their_out
    raise ValueError(
        f"its shape goes from {base.shape} to {param.shape}, but its use does not show its fans, "
        "so it cannot be classified; use it in one plain product, or keep it outside MuP"
    )


def _muon_shortfall(matrix: Matrix) -> float:
    """An update's spectral norm should be √(out / in), and Optax's is never below 1."""
    return min(matrix.columns / matrix.rows, 1) ** 0.5


def _multipliers(ours: Anatomy, base: Anatomy, pairs: dict[str, str]) -> dict[str, float]:
    """By path, the factor that muP has in the forward pass, to fold into the parameter."""
    found = collections.defaultdict(lambda: 1.0)
    for path, param in ours.table.items():  # equalised learning rates have a factor of their own
        found[path] = own_factor(base.table[pairs[path]]) / own_factor(param)
    wanted: dict[tuple[str, str], float] = {}  # a shared layer gets each kind of factor once
    if ours.blocks != base.blocks:
        for fold in ours.branch_ends():
            wanted |= {("depth", path): base.blocks / ours.blocks for path in fold.paths}
    if not _is_same(ours, base):
        wanted |= _for_heads(ours, base, pairs) | _for_attention(ours, base, pairs)
    for (_, path), factor in wanted.items():
        found[path] *= factor
    return found


def _for_heads(ours: Anatomy, base: Anatomy, pairs: dict[str, str]) -> dict[tuple[str, str], float]:
    wanted: dict[tuple[str, str], float] = {}
    for head, signal in ours.tied_heads():
        if (growth := max(_growth(ours.table[head], base.table[pairs[head]]))) != 1:
            fold = ours.folds.required(signal, f"the input of the tied head {head!r}")
            wanted |= {("head", path): 1 / growth for path in fold.paths}
    return wanted


def _for_attention(
    ours: Anatomy, base: Anatomy, pairs: dict[str, str]
) -> dict[tuple[str, str], float]:
    """The logits should fall as 1 / size, whatever factor the model has on them."""
    wanted: dict[tuple[str, str], float] = {}
    theirs = {path: each for each in base.attentions() for path in each.powers}
    for own in ours.attentions():
        other = next((theirs[pairs[p]] for p in own.powers if pairs[p] in theirs), None)
        if other is None:
            if own.size not in {each.size for each in base.attentions()}:
                raise ValueError(
                    f"attention's heads grow to {own.size}, but no parameter sets the size of its "
                    "logits; give its norms a scale, or grow the count of heads instead"
                )
            continue
        c = other.factor * other.size / (own.factor * own.size)
        if not math.isclose(c, 1, rel_tol=1e-6):
            wanted |= {("attention", path): c**power for path, power in own.powers.items()}
    return wanted
