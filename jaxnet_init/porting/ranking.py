"""Which of a parameter's options is likeliest, given what the others have taken."""

import dataclasses
import difflib
import functools
import math
import re
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Self

from jaxnet_init.core.param import Param
from jaxnet_init.porting.inventory import Held, Inventory, numbers_in
from jaxnet_init.porting.options import ALL_ROWS, Option, biases_for, options_for

_MOST_TENSORS = 32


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
    """

    settled: Ledger | None = None
    chosen: dict[Unit, Option] = dataclasses.field(default_factory=dict)
    rows: dict[str, int] = dataclasses.field(default_factory=dict)
    patterns: set[Hashable] = dataclasses.field(default_factory=set)
    touched: int = 0

    def on_top(self) -> Self:
        return type(self)(self, touched=self.touched)

    def add(self, unit: Unit, option: Option, inventory: Inventory) -> None:
        self.chosen[unit] = option
        self.patterns.update(unit.patterns(option))
        for family, taken in zip(option.families, option.taken, strict=True):
            for name in family.names:
                rows = self.taken(name) | taken
                self.rows[name] = (
                    ALL_ROWS if rows == (1 << option.length) - 1 and taken > 0 else rows
                )
                self.touched |= inventory.held[name].bit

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
            # A table that the module ties to its head may be two parameters here.
            is_tied = held.name in unit.fed and held.use and held.use.name == "embedding"
            if is_taken and not is_tied:
                continue
            cost = option.cost + 1.5 * _waiting(held, ledger)
            cost -= 0.5 * (ledger.taken(held.name) > 0)  # the rest of a fused tensor has to follow
            cost -= ledger.has_sibling(unit, option) + 0.9 * (option.rows.twist in twists)
            if kernel is not None:
                is_beside = _stems(option) >= _stems(kernel) and option.rows == kernel.rows
                cost += 0 if is_beside else 3
            yield cost, option

    return sorted(costs(), key=lambda pair: pair[0])


def _shortlist(unit: Unit, ledger: Ledger, inventory: Inventory) -> list[Held]:
    """The tensors that are next in the module's own order, and whose sizes could fit."""
    size, settled = math.prod(unit.param.slice_shape), ledger.settled or ledger
    is_kernel = unit.param.role == "weight"

    def could_fit(held: Held) -> bool:
        is_free = settled.taken(held.name) != ALL_ROWS or held.name in unit.fed
        return is_free and (
            held.values.size % (size or 1) == 0 or (is_kernel and held.values.ndim > 1)
        )

    numbers = [number for _, number in numbers_in(unit.path)]
    waiting = {held: _waiting(held, ledger) for held in filter(could_fit, inventory.held.values())}
    fewest = min(waiting.values(), default=0)
    near = [held for held in waiting if waiting[held] <= fewest + 4]
    near.sort(key=lambda held: (held.name not in unit.fed, waiting[held]))
    alike = (
        h for h in near[_MOST_TENSORS:] if [n for _, n in numbers_in(h.name)][:2] == numbers[:2]
    )
    return [*near[:_MOST_TENSORS], *alike]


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
    last = [[number for _, number in numbers_in(name)][:2] for name in (unit.path, held.name)]
    return cost + 0.6 * (len(last[0]) == len(last[1]) == 2 and last[0] != last[1])


def _words(name: str) -> str:
    """The name of the layer that holds a tensor."""
    return "".join(re.split(r"[./]", name.lower())[-2:-1])


def _stems(option: Option) -> set[str]:
    return {re.sub("weight|bias", "", family.template) for family in option.families}


@functools.lru_cache(maxsize=2**14)
def _paired_numbers(path: str, name: str) -> Sequence[tuple[str, str, int]]:
    return [(a, b, m - n) for a, m in numbers_in(path) for b, n in numbers_in(name)]
