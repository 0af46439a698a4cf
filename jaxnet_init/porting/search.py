"""Find each parameter's tensors by walking the model and checking values on the way.

Each parameter first gets its likeliest option. The input of every later product is a checkpoint:
if the module has a product that takes the same values, the choices before it are confirmed. If it
has none, other choices are tried, the likeliest first. Branches that start alike can pass for each
other for a while, so the walk goes back to such a fork if it gets stuck.
"""

import collections
import copy
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from jaxnet_init.base.progress import progress
from jaxnet_init.core.node import Table
from jaxnet_init.porting.distances import output_error
from jaxnet_init.porting.in_jax import Machine, Node, Slot
from jaxnet_init.porting.inventory import Inventory
from jaxnet_init.porting.options import ALL_ROWS, Option, values_of
from jaxnet_init.porting.ranking import Ledger, Unit, gather, ranked, replay, trials

_MOST_TRIALS, _MOST_FORKS = 200, 4
# After so many checkpoints in a row that nothing fits, the models differ and trials are wasted.
_MOST_FAILURES = 3
# A setting such as GELU's form changes values by less than this, and a wrong tensor by more.
_NEARLY = 1e-2
_CLOSE_RIVAL = 1.5


@dataclasses.dataclass
class _State:
    """All that a return to a fork has to undo.

    Attributes:
        settled, open: the choices that are confirmed, and those on top of them that are not.
        good: a checkpoint this near needs no trials.
        failures: how many checkpoints in a row have failed.
        units: by path, the parameters that were met.
        forks: the states at which other choices passed too, each with those choices.
    """

    settled: Ledger
    open: Ledger
    good: float
    position: int = 0
    failures: int = 0
    units: dict[str, Unit] = dataclasses.field(default_factory=dict)
    forks: tuple[_State, ...] = ()

    def copy(self, chosen: Ledger | None = None) -> _State:
        """A copy that later steps leave alone, perhaps with other open choices."""
        settled = self.settled.copy()
        on_top = (chosen or self.open).copy(settled)
        return copy.replace(self, settled=settled, open=on_top, units=dict(self.units))


class Search:
    """Runs at construction.

    Attributes:
        chosen: by path, the option of each parameter that has one.
        unmatched: the paths of those that no tensor fits.
        doubtful: the paths of those that neither agreeing values nor a sibling bear out.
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
        self._output, self._tolerance, self._loaded = output, tolerance, dict[str, Option]()
        self._paths = {slot: path for path, slot in machine.params.items() if path in table}
        self._factors_in = collections.defaultdict[str, list[str]](list)
        for path in self._paths.values():
            if table[path].role in ("weight", "scale"):
                self._factors_in[path.rpartition("/")[0]].append(path)
        self._nodes = [node for node in machine.nodes if any(map(machine.is_data, node.outputs))]
        self._now = _State(settled := Ledger(), settled.on_top(), tolerance)

        stuck: set[int] = set()
        for position in progress(range(len(self._nodes) + 1), "port: matching"):
            if not (self._visit(position) or self._passes_from_a_fork(position, stuck)):
                stuck.add(position)

        settled, on_top = self._now.settled, self._now.open
        self.chosen = {unit.path: o for unit, o in (settled.chosen | on_top.chosen).items()}
        self.taken = on_top.taken
        self.unmatched = [path for path in table if path not in self.chosen]
        self.doubtful = [u.path for u, o in on_top.chosen.items() if not settled.has_sibling(u, o)]

    def _visit(self, position: int) -> bool:
        """Whether all is well at a node, or after the last one at the output."""
        self._now.position, machine, inputs = position, self._machine, self._inventory.inputs
        if position == len(self._nodes):
            self._start([path for path in self._table if path not in self._now.units], ())
            return self._check(machine.output, lambda values: output_error(values, self._output))
        node, fed = self._nodes[position], set[str]()
        data = machine.weighted_input(node)
        may_fit = data is not None and self._inventory.awaits(
            math.prod(data.var.shape), lambda name: self._now.open.taken(name) != ALL_ROWS
        )
        agrees = data is None or self._check(data, inputs.distance, may_fit)
        paths = [path for path in self._met_at(node) if path not in self._now.units]
        if paths and data is not None and not (node.op and node.op.bodies):
            limit, near = (
                max(10 * self._now.good, self._tolerance),
                inputs.nearest(machine.get(data)),
            )
            fed = {n for gap, _, users in near if gap <= limit for names in users for n in names}
        return self._start(paths, fed) and agrees

    def _passes_from_a_fork(self, position: int, stuck: Collection[int]) -> bool:
        here = self._now
        for fork in reversed(here.forks[-_MOST_FORKS:] if here.failures <= _MOST_FAILURES else ()):
            self._go_to(fork.copy())
            if all(self._visit(at) or at in stuck for at in range(fork.position, position + 1)):
                return True
        self._go_to(here)
        return False

    def _go_to(self, state: _State) -> None:
        self._now = state
        self._load(state.settled)
        self._load(state.open)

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

    def _start(self, paths: Collection[str], fed: Collection[str]) -> bool:
        """Give each of these its likeliest option, and say whether each has one."""
        now, has_options = self._now, True
        for path in sorted(paths, key=lambda path: self._table[path].role == "bias"):
            unit = now.units[path] = Unit(path, self._table[path], self._kernel_of(path), fed)
            unit.options = gather(unit, now.open, self._inventory)
            if options := ranked(unit, now.open, self._inventory):
                now.open.add(unit, options[0][1], self._inventory)
                self._load(now.open)
            else:
                self._machine.set(self._machine.params[path], np.zeros(unit.param.shape))
                self._loaded.pop(path, None)
                has_options = False
        return has_options

    def _kernel_of(self, path: str) -> Unit | None:
        """For a bias, the one kernel or scale beside it, or else the kernel that it is added to."""
        if self._table[path].role != "bias":
            return None
        units, parent = self._now.units, path.rpartition("/")[0]
        beside = [at for at in self._factors_in[parent] if at in units]
        added = [use.layer.path for use in self._machine.reading.uses.by_path[path] if use.layer]
        return units.get(next(iter(beside if len(beside) == 1 else added or beside), ""))

    def _check(
        self, slot: Slot, distance: Callable[[np.ndarray], float], may_fit: bool = True
    ) -> bool:
        """False if the slot should have a counterpart, and no choices give it one."""
        now, bit = self._now, lambda unit: self._machine.params[unit.path].upstream
        if not (units := [unit for unit in now.open.chosen if bit(unit) & slot.upstream]):
            return True

        def measure() -> float:
            return distance(self._machine.get(slot))

        gap = measure()
        has_hope = now.failures < _MOST_FAILURES or slot is self._machine.output
        if gap > now.good and may_fit and has_hope:
            gap = self._improve(units, measure, gap)
        if gap > max(_NEARLY, self._tolerance):
            now.failures += may_fit
            return not may_fit
        now.good, now.failures = max(now.good, min(4 * gap, _NEARLY)), 0
        self._confirm(units, measure, gap)
        return True

    def _improve(self, units: Sequence[Unit], measure: Callable[[], float], gap: float) -> float:
        """Keep the choices that do best, if they do clearly better than the present ones."""
        now, last_hope = self._now, math.inf
        for cost, ledger in itertools.islice(
            trials(now.open, units, self._inventory), _MOST_TRIALS
        ):
            if gap <= now.good or cost > last_hope:
                break
            self._load(ledger)
            if 3 * (new := measure()) < gap:
                now.open, gap = ledger, new
            if gap <= _NEARLY:
                last_hope = min(last_hope, cost + 2 * _CLOSE_RIVAL)
        self._load(now.open)
        return gap

    def _confirm(self, units: Sequence[Unit], measure: Callable[[], float], gap: float) -> None:
        now, chosen = self._now, self._now.open.chosen
        doubtful = [
            u for u in units if not now.settled.has_sibling(u, chosen[u]) and self._has_rival(u)
        ]
        unfelt = {unit for unit in doubtful if not self._is_felt(unit, measure, gap)}
        unfelt |= {unit for unit in units if unit.kernel in unfelt}
        for unit in (unit for unit in doubtful if unit not in unfelt):
            self._note_a_fork(unit, measure)
        for unit in (unit for unit in units if unit not in unfelt):
            now.settled.add(unit, chosen[unit], self._inventory)
        now.open = now.settled.on_top()
        for unit in (unit for unit in chosen if unit not in now.settled.chosen):
            now.open.add(unit, chosen[unit], self._inventory)

    def _note_a_fork(self, unit: Unit, measure: Callable[[], float]) -> None:
        now, name = self._now, self._now.open.chosen[unit].name
        other = replay(now.open, {}, self._inventory, refused=(unit, name))[0]
        if len(other.chosen) == len(now.open.chosen):
            self._load(other)
            if measure() <= now.good:
                now.forks += (now.copy(other),)
            self._load(now.open)

    def _has_rival(self, unit: Unit) -> bool:
        """Whether the choice is doubtful enough that values have to bear it out."""
        option = self._now.open.chosen[unit]
        if unit.kernel is not None and option.follows:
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
            if self._loaded.get(unit.path) is not option:
                values = values_of(option, unit.param, self._inventory)
                self._machine.set(self._machine.params[unit.path], values)
                self._loaded[unit.path] = option
