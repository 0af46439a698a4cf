"""Which of a parameter's options is likeliest, given what the others have taken."""

import dataclasses
import difflib
import functools
import heapq
import itertools
import math
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Self

from jaxnet_init.core.param import Param
from jaxnet_init.porting.inventory import Held, Inventory, numbers_in
from jaxnet_init.porting.options import ALL_ROWS, Option, biases_for, options_for

_MOST_TENSORS, _MOST_AHEAD, _MOST_REPLAYS = 32, 4, 1000


@dataclasses.dataclass(eq=False)
class Unit:
    """A parameter to find.

    Attributes:
        kernel: for a bias, the unit of its kernel.
        fed: the tensors whose products take the same data as this parameter's, if any does.
    """

    path: str
    param: Param
    kernel: Unit | None
    fed: Collection[str]
    options: list[Option] = dataclasses.field(default_factory=list)

    def patterns(self, option: Option) -> list[Hashable]:
        """What the same choice for a sibling, such as the next block or expert, has in common."""
        pairs = _paired_numbers(self.path, option.name)
        return [(*pair, option.steps, len(option.families)) for pair in pairs]


@dataclasses.dataclass
class Ledger:
    """The choices so far. Those that are not yet confirmed lie on top of the `settled` ones.

    Attributes:
        rows: by name, the bits of the rows that are taken.
        touched: the bits of the parameters that anything is taken of.
        spent: a bit, by `rank`, for each tensor of which these choices leave nothing to take.
    """

    settled: Ledger | None = None
    chosen: dict[Unit, Option] = dataclasses.field(default_factory=dict)
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    patterns: set[Hashable] = dataclasses.field(default_factory=set)
    touched: int = 0
    spent: int = 0

    def on_top(self) -> Self:
        return type(self)(self, touched=self.touched)

    def copy(self, settled: Ledger | None = None) -> Self:
        parts = dict(self.chosen), dict(self.rows), set(self.patterns)
        return type(self)(settled, *parts, self.touched, self.spent)

    def add(self, unit: Unit, option: Option, inventory: Inventory) -> None:
        self.chosen[unit] = option
        self.patterns.update(unit.patterns(option))
        for family, taken in zip(option.families, option.taken, strict=True):
            for name in family.names:
                rows = self.taken(name) | taken
                self.rows[name] = (
                    ALL_ROWS if rows == (1 << option.length) - 1 and taken > 0 else rows
                )
                held = inventory.held[name]
                self.touched |= held.bit
                self.spent |= (self.rows[name] == ALL_ROWS and not held.is_tied) << held.rank

    def taken(self, name: str) -> int:
        return self.rows.get(name, self.settled.taken(name) if self.settled else 0)

    def choice_of(self, unit: Unit) -> Option | None:
        return self.chosen.get(unit) or (self.settled.choice_of(unit) if self.settled else None)

    def has_sibling(self, unit: Unit, option: Option) -> bool:
        """Whether a sibling was given the like of this option."""
        is_here = not self.patterns.isdisjoint(unit.patterns(option))
        return is_here or (self.settled is not None and self.settled.has_sibling(unit, option))


def gather(unit: Unit, ledger: Ledger, inventory: Inventory) -> list[Option]:
    """A unit's options, with the part of their cost that no other choice changes."""
    tensors = _shortlist(unit, ledger, inventory)
    options = list(options_for(unit.param, tensors, inventory))
    rank = {name: n for n, name in enumerate(dict.fromkeys(option.name for option in options))}
    cost = {name: _unlikeness(unit, inventory.held[name]) for name in rank}
    places = {held.name: place for place, held in enumerate(h for h in tensors if h.name in rank)}
    options = [
        o._replace(cost=o.cost + cost[o.name] + min(0.1 * places[o.name], 0.5)) for o in options
    ]
    kernels = {(o.families, o.rows): o for o in unit.kernel.options} if unit.kernel else {}
    following = [
        b for kernel in kernels.values() for b in biases_for(unit.param, kernel, inventory)
    ]
    return following + [option._replace(cost=option.cost + bool(following)) for option in options]


def ranked(unit: Unit, ledger: Ledger, inventory: Inventory) -> list[tuple[float, Option]]:
    """The options that are still free, with their costs, likeliest first."""
    kernel = ledger.choice_of(unit.kernel) if unit.kernel else None
    twists = {option.rows.twist for option in ledger.chosen.values()} - {()}

    def costs() -> Iterator[tuple[float, Option]]:
        for option in unit.options:
            pairs = zip(option.families, option.taken, strict=True)
            is_taken = any(ledger.taken(family.names[0]) & taken for family, taken in pairs)
            held = inventory.held[option.name]
            if is_taken and not (held.is_tied and unit.param.role == "weight"):
                continue
            cost = option.cost + 1.5 * _waiting(held, ledger)
            cost += 2.0 * is_taken
            cost -= 0.5 * (ledger.taken(held.name) > 0)  # the rest of a fused tensor has to follow
            cost -= ledger.has_sibling(unit, option) + 0.9 * (option.rows.twist in twists)
            if kernel is not None:
                is_beside = _stems(option) >= _stems(kernel) and option.rows == kernel.rows
                cost += 0 if is_beside else 3
            yield cost, option

    return sorted(costs(), key=lambda pair: pair[0])


def trials(
    ledger: Ledger, units: Sequence[Unit], inventory: Inventory
) -> Iterator[tuple[float, Ledger]]:
    """Other choices for all in a ledger, by how far they depart from the likeliest for `units`."""
    count = itertools.count()
    heap: list[tuple[float, int, dict[Unit, int]]] = [(0.0, next(count), {})]
    for _ in range(_MOST_REPLAYS):
        if not heap:
            return
        cost, _, ranks = heapq.heappop(heap)
        other, regrets = replay(ledger, ranks, inventory)
        if len(other.chosen) == len(ledger.chosen):
            yield cost, other
        # Departures are made in order, so that each set of them comes up once.
        for unit in filter(regrets.__contains__, units[max(map(units.index, ranks), default=0) :]):
            further = {**ranks, unit: ranks.get(unit, 0) + 1}
            more = regrets[unit] + 0.2 * (unit not in ranks)
            heapq.heappush(heap, (cost + more, next(count), further))


def replay(
    ledger: Ledger,
    ranks: Mapping[Unit, int],
    inventory: Inventory,
    refused: tuple[Unit, str] | None = None,
) -> tuple[Ledger, dict[Unit, float]]:
    """Each of a ledger's units with the option of its rank, and how much more its next one costs.

    `refused` is a unit, and a tensor that it may not take.
    """
    assert ledger.settled is not None
    other, regrets = ledger.settled.on_top(), {}
    for unit in ledger.chosen:
        options = [
            each for each in ranked(unit, other, inventory) if (unit, each[1].name) != refused
        ]
        if options := options[ranks.get(unit, 0) :]:
            other.add(unit, options[0][1], inventory)
        if len(options) > 1:
            regrets[unit] = options[1][0] - options[0][0]
    return other, regrets


def _shortlist(unit: Unit, ledger: Ledger, inventory: Inventory) -> list[Held]:
    """The tensors that are next in the module's own order, and whose sizes could fit."""
    size, settled = math.prod(unit.param.slice_shape), ledger.settled or ledger
    is_kernel, waiting, limit = unit.param.role == "weight", dict[Held, int](), math.inf
    for held in _unspent(settled, inventory):
        if held.upstream.bit_count() - ledger.touched.bit_count() > limit:
            break  # all that follow wait for at least as many
        if held.values.size % (size or 1) == 0 or (is_kernel and held.values.ndim > 1):
            waiting[held] = _waiting(held, ledger)
            limit = min(limit, waiting[held] + _MOST_AHEAD)
    near = [held for held in waiting if waiting[held] <= limit]
    near.sort(key=lambda held: (held.name not in unit.fed, waiting[held], held.place))
    alike = (
        held for held in near[_MOST_TENSORS:] if _indices(held.name) == _indices(unit.path) != []
    )
    return [*near[:_MOST_TENSORS], *alike]


def _unspent(ledger: Ledger, inventory: Inventory) -> Iterator[Held]:
    """Shallow ones first, and without a look at those that are spent."""
    bits = ~ledger.spent
    while (rank := (bits & -bits).bit_length() - 1) < len(inventory.shallow_first):
        yield inventory.shallow_first[rank]
        bits &= bits - 1


def _waiting(held: Held, ledger: Ledger) -> int:
    """How many of the parameters before its use nothing has taken."""
    return (held.upstream & ~ledger.touched).bit_count()


def _unlikeness(unit: Unit, held: Held) -> float:
    """What roles and names say against a tensor. They only set the order in which to try."""
    role, leaf = unit.param.role, held.name.rpartition(".")[2]
    cost = 4.0 * (bool(unit.fed) and held.name not in unit.fed and role == "weight")
    cost += 1.5 * ((role == "bias") != ("bias" in leaf or leaf == "beta"))
    cost += 3.0 * ((role == "statistic") == bool(held.bit)) + 2.0 * (held.order == math.inf)
    cost += 0.5 * (
        role == "statistic" and ("var" in leaf) != ("var" in unit.path.rpartition("/")[2])
    )
    is_recurrent = getattr(unit.param, "is_recurrent", "recurrent" in unit.path)
    cost += 1.5 * (role == "weight" and bool(is_recurrent) != ("_hh" in leaf) and "h_l" in leaf)
    ours, theirs = (_words(name) for name in (unit.path, held.name))
    cost += 0.4 * (1 - difflib.SequenceMatcher(None, ours, theirs).ratio()) + 0.2 * (
        ours[:1] != theirs[:1]
    )
    # Lists are counted alike on both sides. For an idle tensor, that is all there is to go by.
    ours_at, theirs_at = (_indices(name) for name in (unit.path, held.name))
    is_elsewhere = len(ours_at) == len(theirs_at) and ours_at != theirs_at
    return cost + is_elsewhere * (0.6 if held.use else 3.0)


def _indices(name: str) -> list[str]:
    return re.findall(r"(?<![^./])\d+(?![^./])", name)


def _words(name: str) -> str:
    """The name of the layer that holds a tensor."""
    return "".join(re.split(r"[./]", name.lower())[-2:-1])


def _stems(option: Option) -> set[str]:
    return {re.sub("weight|bias", "", family.template) for family in option.families}


@functools.lru_cache(maxsize=2**14)
def _paired_numbers(path: str, name: str) -> Sequence[tuple[str, str]]:
    """The two without a number that they share."""
    return [(a, b) for a, m in numbers_in(path) for b, n in numbers_in(name) if m == n]
