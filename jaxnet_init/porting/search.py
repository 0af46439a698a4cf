"""Find each parameter's tensors by walking the model and checking values on the way.

Each parameter first gets its likeliest option. The input of every later product is a checkpoint:
if the module has a product that takes the same values, the choices before it are confirmed. If it
has none, other choices are tried, the likeliest first.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxnet_init.core.node import Table
from jaxnet_init.porting.distances import output_error
from jaxnet_init.porting.in_jax import Machine, Node, Slot
from jaxnet_init.porting.inventory import Inventory
from jaxnet_init.porting.options import Option, values_of
from jaxnet_init.porting.ranking import Ledger, Unit, gather, ranked

_MOST_TRIALS = 200
# After so many checkpoints in a row that nothing fits, the models differ and trials are wasted.
_MOST_FAILURES = 3
# A setting such as GELU's form changes values by less than this, and a wrong tensor by more.
_NEARLY = 1e-2
_CLOSE_RIVAL = 1.5

type _Ranks = Mapping[Unit, int]


class Search:
    """Runs at construction.

    Attributes:
        chosen: by path, the option of each parameter that has one.
        unmatched: the paths of those that no tensor fits.
        unconfirmed: the paths of those that no agreeing values bear out.
        ambiguous: the paths of those that the example does not feel, and no sibling settles.
    """

    def __init__(
        self,
        machine: Machine,
        table: Table,
        inventory: Inventory,
        output: np.ndarray,
        tolerance: float,
    ) -> None:
        """`table` has the parameters to find. The others have their values."""
        self._machine, self._table, self._inventory = machine, table, inventory
        self._settled, self._open, self._unfelt = Ledger(), list[Unit](), set[Unit]()
        self._ledger, self._units = self._settled.on_top(), dict[str, Unit]()
        self._loaded: dict[Unit, Option] = {}
        self._good, self._failures, self._tolerance = tolerance, 0, tolerance
        self._paths = {slot: path for path, slot in machine.params.items() if path in table}
        self.unmatched: list[str] = []

        for node in machine.nodes:
            if any(map(machine.is_data, node.outputs)):
                self._visit(node)
        self._start([path for path in table if path not in self._units], ())
        self._check(machine.output, lambda values: output_error(values, output))

        everything = self._settled.chosen | self._ledger.chosen
        self.chosen = {unit.path: option for unit, option in everything.items()}
        self.taken = self._ledger.taken
        guessed = [u for u, o in self._ledger.chosen.items() if not self._settled.has_sibling(u, o)]
        is_felt = {u: u not in self._unfelt and self._reaches(u, machine.output) for u in guessed}
        self.unconfirmed = [unit.path for unit in guessed if is_felt[unit]]
        self.ambiguous = [unit.path for unit in guessed if not is_felt[unit]]

    def _visit(self, node: Node) -> None:
        data, inputs, fed = self._machine.weighted_input(node), self._inventory.inputs, set[str]()
        if data is not None:
            self._check(data, inputs.distance, inputs.has_size(math.prod(data.var.shape)))
        if paths := [path for path in self._met_at(node) if path not in self._units]:
            near = () if data is None else inputs.nearest(self._machine.get(data))
            limit = max(10 * self._good, self._tolerance)
            fed = {n for gap, _, users in near if gap <= limit for names in users for n in names}
            self._start(paths, fed)

    def _met_at(self, node: Node) -> dict[str, None]:
        """The parameters that meet the data here, in the order in which they were put together."""
        found, pending, seen = dict[str, None](), node.inputs[::-1], set[Slot]()
        while pending:
            if (slot := pending.pop()) in self._paths:
                found[self._paths[slot]] = None
            elif (
                slot.upstream
                and slot.maker
                and slot not in seen
                and not self._machine.is_data(slot)
            ):
                pending += slot.maker.inputs[::-1]
            seen.add(slot)
        return found

    def _start(self, paths: Collection[str], fed: Collection[str]) -> None:
        """Give each of these its likeliest option."""
        uses = self._machine.reading.uses.by_path
        for path in sorted(paths, key=lambda path: self._table[path].role == "bias"):
            param, kernels = self._table[path], [use.layer.path for use in uses[path] if use.layer]
            parent = path.rpartition("/")[0]
            beside = (
                [at for at in self._units if at.rpartition("/")[0] == parent]
                if param.role == "bias"
                else []
            )
            beside = [at for at in beside if self._table[at].role == "weight"]
            kernel = (
                self._units.get(next(iter(beside or kernels), "")) if param.role == "bias" else None
            )
            unit = self._units[path] = Unit(path, param, kernel, fed)
            unit.options = gather(unit, self._ledger, self._inventory)
            if not (options := ranked(unit, self._ledger, self._inventory)):
                self.unmatched.append(path)
                self._machine.set(self._machine.params[path], np.zeros(param.shape))
                continue
            self._open.append(unit)
            self._ledger.add(unit, options[0][1], self._inventory)
            self._load(self._ledger)

    def _check(
        self, slot: Slot, distance: Callable[[np.ndarray], float], may_fit: bool = True
    ) -> None:
        if not (units := [unit for unit in self._open if self._reaches(unit, slot)]):
            return

        def measure() -> float:
            return distance(self._machine.get(slot))

        gap = measure()
        if gap > self._good and may_fit and self._failures < _MOST_FAILURES:
            gap = self._improve(units, measure, gap)
        if gap <= max(_NEARLY, self._tolerance):
            self._good, self._failures = max(self._good, min(4 * gap, _NEARLY)), 0
            self._confirm(units, measure, gap)
        else:
            self._failures += may_fit

    def _improve(self, units: Sequence[Unit], measure: Callable[[], float], gap: float) -> float:
        """Keep the choices that do best, if they do clearly better than the present ones."""
        best, last_hope = self._ledger, math.inf
        for cost, ledger in itertools.islice(self._trials(units), _MOST_TRIALS):
            if gap <= self._good or cost > last_hope:
                break
            self._load(ledger)
            if 3 * (new := measure()) < gap:
                best, gap = ledger, new
            if gap <= _NEARLY:
                last_hope = min(last_hope, cost + 2 * _CLOSE_RIVAL)
        self._load(best)
        self._ledger = best
        return gap

    def _trials(self, units: Sequence[Unit]) -> Iterator[tuple[float, Ledger]]:
        """Choices for all that is open, by how far they depart from the likeliest for `units`."""
        count = itertools.count()
        heap: list[tuple[float, int, _Ranks]] = [(0.0, next(count), {})]
        while heap:
            cost, _, ranks = heapq.heappop(heap)
            ledger, regrets = self._replay(ranks)
            if len(ledger.chosen) == len(self._open):
                yield cost, ledger
            # Departures are made in order, so that each set of them comes up once.
            for unit in units[max(map(units.index, ranks), default=0) :]:
                if unit in regrets:
                    further = {**ranks, unit: ranks.get(unit, 0) + 1}
                    step = regrets[unit] + 0.2 * (unit not in ranks)
                    heapq.heappush(heap, (cost + step, next(count), further))

    def _replay(self, ranks: _Ranks) -> tuple[Ledger, dict[Unit, float]]:
        """Each open unit with the option of its rank, and how much more its next one costs."""
        ledger, regrets = self._settled.on_top(), {}
        for unit in self._open:
            options = ranked(unit, ledger, self._inventory)[ranks.get(unit, 0) :]
            if options:
                ledger.add(unit, options[0][1], self._inventory)
            if len(options) > 1:
                regrets[unit] = options[1][0] - options[0][0]
        return ledger, regrets

    def _confirm(self, units: Sequence[Unit], measure: Callable[[], float], gap: float) -> None:
        chosen, sure = self._ledger.chosen, self._settled
        for unit in units:
            is_sure = sure.has_sibling(unit, chosen[unit]) or not self._has_rival(unit)
            follows_a_doubt = unit.kernel in self._unfelt and unit.kernel in chosen
            if not follows_a_doubt and (is_sure or self._is_felt(unit, measure, gap)):
                sure.add(unit, chosen[unit], self._inventory)
                self._open.remove(unit)
                self._unfelt.discard(unit)
            else:
                self._unfelt.add(unit)
        self._ledger = sure.on_top()
        for unit in self._open:
            self._ledger.add(unit, chosen[unit], self._inventory)

    def _has_rival(self, unit: Unit) -> bool:
        """Whether the choice is doubtful enough that values have to bear it out."""
        option = self._ledger.chosen[unit]
        if unit.kernel is not None and unit.kernel.options and option.cost < _CLOSE_RIVAL:
            return False  # a bias goes with its kernel, although a key's is never felt
        others = (
            o for o in unit.options if (o.families, o.taken) != (option.families, option.taken)
        )
        is_idle = self._inventory.held[option.name].use is None
        return is_idle or any(other.cost < option.cost + _CLOSE_RIVAL for other in others)

    def _is_felt(self, unit: Unit, measure: Callable[[], float], gap: float) -> bool:
        slot = self._machine.params[unit.path]
        values = self._machine.get(slot)
        self._machine.set(slot, np.roll(values, 1) * 2)
        moved = measure()
        self._machine.set(slot, values)
        return moved > 3 * gap + 1e-6

    def _load(self, ledger: Ledger) -> None:
        for unit, option in ledger.chosen.items():
            if self._loaded.get(unit) is not option:
                values = values_of(option, unit.param, self._inventory)
                self._machine.set(self._machine.params[unit.path], values)
                self._loaded[unit] = option

    def _reaches(self, unit: Unit, slot: Slot) -> bool:
        return bool(self._machine.params[unit.path].upstream & slot.upstream)
