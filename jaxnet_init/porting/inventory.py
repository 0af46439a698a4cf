"""What one recorded run shows of a module's tensors."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import Shape
from jaxnet_init.porting.distances import Pool
from jaxnet_init.porting.events import Event, Recording

_NUMBER = re.compile(r"\d+")


@dataclasses.dataclass(eq=False)
class Held:
    """One tensor.

    Attributes:
        bit: its own bit, if it is a parameter.
        upstream: the bits of the parameters that come before its first use.
        order: when that use is. An idle tensor has the place of a sibling, if one is used.
        use: the operation that first reads it.
        place, rank: its index among the inventory's `held`, and among its `shallow_first`.
        is_tied: whether it is a table that is a head too. JAX may have a parameter for each.
    """

    name: str
    values: np.ndarray
    bit: int
    upstream: int = 0
    order: float = np.inf
    use: Event | None = None
    is_tied: bool = False
    place: int = 0
    rank: int = 0


class Family(NamedTuple):
    """Tensors that differ only in numbers, one for each index of a stack's leading axes.

    Attributes:
        template: their name, as `rename` takes it.
        stack: the sizes of those axes.
        doubt: how much less likely it is than the likeliest family.
    """

    template: str
    names: tuple[str, ...]
    stack: Shape = ()
    doubt: float = 0.0


def numbers_in(name: str) -> list[tuple[str, int]]:
    """For each number in a name, the name without it, and that number."""
    return [
        (f"{name[: at.start()]}#{name[at.end() :]}", int(at[0])) for at in _NUMBER.finditer(name)
    ]


class Inventory:
    """The tensors in the order of their first uses, and the sizes that layouts may depend on.

    Attributes:
        shallow_first: the tensors, by how many parameters come before each.
        inputs: what each product takes, and the output.
        heads: each (count, size) that the module cuts a last axis into.
        channels: the counts of its convolutions' channels.
        rotates: whether it may have rotary positions.
    """

    def __init__(self, recording: Recording, parameters: Collection[str]) -> None:
        pairs = enumerate(recording.tensors.items())
        self.held = {name: Held(name, a, (name in parameters) << bit) for bit, (name, a) in pairs}
        self._cached_family = functools.cache(self._family)
        self._siblings = collections.defaultdict[str, list[tuple[int, str]]](list)
        for name in self.held:
            for blank, number in numbers_in(name):
                self._siblings[blank].append((number, name))
        self._follow(events := recording.events)
        self.held = dict(sorted(self.held.items(), key=lambda item: item[1].order))
        self.shallow_first = sorted(self.held.values(), key=lambda h: h.upstream.bit_count())
        for index, (a, b) in enumerate(zip(self.held.values(), self.shallow_first, strict=True)):
            a.place = b.rank = index
        products = [event for event in events if event.tensors and event.operands]
        taken = [(event.operands[0], event.tensors) for event in products]
        self.inputs = Pool[Sequence[str]]([*taken, (recording.output, ())])
        shapes = (np.array(event.settings.get("shape", ())) for event in events)
        self.heads = sorted({(int(s[-2]), int(s[-1])) for s in shapes if len(s) > 3 and s.all()})
        convolved = (self.held[n] for e in products if e.name == "convolution" for n in e.tensors)
        self.channels = sorted(
            {n for h in convolved if h.values.ndim > 2 for n in h.values.shape[:2]}
        )
        self.rotates = any(event.name in ("neg", "sin", "sub") for event in events)

    def awaits(self, size: int, is_free: Callable[[str], bool]) -> bool:
        """Whether a product whose weights are free takes an array of this size."""
        names = (name for names in self.inputs.latest_of(size) for name in names)
        return any(is_free(name) or self.held[name].is_tied for name in names)

    def families(self, name: str, stack: Shape) -> Iterator[Family]:
        """The ways to fill a stack from this tensor on. The tensors hold any axes that are left."""
        places = list(_NUMBER.finditer(name))
        for count in range(len(stack) + 1):
            for chosen in itertools.combinations(range(len(places)), count):
                if family := self._cached_family(name, chosen, stack[:count]):
                    yield family

    def _family(self, name: str, chosen: Shape, stack: Shape) -> Family | None:
        parts, blanks = re.split(r"(\d+)", name), numbers_in(name)
        shown, runs, doubt = list(parts), [], 0.1 * sum(chosen)
        for place, size in zip(chosen, stack, strict=True):
            blank, own = blanks[place]
            alike = (
                n for n, each in self._siblings[blank] if self._shape(each) == self._shape(name)
            )
            later = sorted(number for number in alike if number >= own)
            if len(later) < size:
                return None
            runs.append(later[:size])
            doubt += 0.5 * (len(later) > size)
            listed = ",".join(map(str, runs[-1])) + "," * (size == 1)
            shown[2 * place + 1] = "{}" if runs[-1] == list(range(size)) else f"{{{listed}}}"
        names = []
        for numbers in itertools.product(*runs):
            for place, number in zip(chosen, numbers, strict=True):
                parts[2 * place + 1] = str(number)
            names.append("".join(parts))
        is_whole = all(self._shape(each) == self._shape(name) for each in names)
        return Family("".join(shown), tuple(names), stack, doubt) if is_whole else None

    def _shape(self, name: str) -> Shape | None:
        return self.held[name].values.shape if name in self.held else None

    def _follow(self, events: Sequence[Event]) -> None:
        upstream: dict[Event, int] = {}
        for order, event in enumerate(events):
            before = functools.reduce(int.__or__, (upstream[each] for each in event.parents), 0)
            own = [self.held[name] for name in event.tensors]
            upstream[event] = before | sum(each.bit for each in own)
            for each in own:
                each.is_tied |= bool(event.operands and each.use and each.use.name == "embedding")
                if each.use is None:
                    each.upstream, each.order, each.use = before, order, event
        for idle in [each for each in self.held.values() if each.use is None]:
            names = (
                name for blank, _ in numbers_in(idle.name) for _, name in self._siblings[blank]
            )
            if used := [name for name in names if self.held[name].use]:
                like = self.held[max(used, key=functools.partial(_shared_start, idle.name))]
                idle.upstream, idle.order = like.upstream, like.order


def _shared_start(a: str, b: str) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), len(a))
