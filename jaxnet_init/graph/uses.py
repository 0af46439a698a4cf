"""What each parameter does where it meets the data."""

import collections
import functools
import math
from collections.abc import Iterator

from jaxnet_init.core import marks
from jaxnet_init.graph import products
from jaxnet_init.graph.constants import distinct, factor_at, is_root
from jaxnet_init.graph.jaxprs import Op, Var, needed
from jaxnet_init.graph.model import Model, Origin
from jaxnet_init.graph.moves import MOVES, made_from
from jaxnet_init.graph.products import PRODUCTS, Use
from jaxnet_init.graph.views import (
    Follower,
    Passage,
    Stop,
    View,
    as_output,
    joined,
    others,
    real,
    size_of,
    stretched,
)

# A parameter with several uses has the first of their roles, as a tied embedding does.
_ROLES = ("embedding", "weight", "scale", "bias")
_KEEP_THE_STATE = (*MOVES, "mul", "select_n")


class Uses:
    """Every use of every parameter of a model.

    Attributes:
        by_path, by_op: the uses of each parameter, and those in each operation.
        additions: for each addition, the uses whose outputs it takes, and how it sees them.
        cells: for the use of each recurrent kernel, those of all the kernels of its layer.
        stepping: the scans in which each step takes its own slice of some parameter.
        supplied: the parameters that a spec takes from the user or from a file.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.follower = model, Follower(model.graph)
        self.additions: dict[Op, list[tuple[Use, Stop]]] = collections.defaultdict(list)
        self.cells: dict[Use, list[Use]] = collections.defaultdict(list)
        self.by_op: dict[Op, list[Use]] = collections.defaultdict(list)
        self.supplied: set[str] = set()
        self.by_path = {path: self._find(path) for path in model.indices}
        for use in self:
            self.by_op[use.op].append(use)
        self.stepping = {scan for use in self for scan in use.view.picked.values() if scan}
        self._statistics = self._find_statistics()
        weights = [use for use in self if use.role == "weight"]
        self._settle_stacks(weights)
        for use in self:
            if use.result is not None:
                self._follow_output(use, use.result.replace(factor=1.0))
        self._find_cells(weights)
        for use in self:
            if use.role == "bias":
                self._place_bias(use)
            if self._biases_attention(use):
                use.role, use.result = "bias", None

    def __iter__(self) -> Iterator[Use]:
        return (use for uses in self.by_path.values() for use in uses)

    def role(self, path: str) -> str:
        """A parameter's role. If no use says, a matrix is a weight and a vector a scale."""
        if path in self._statistics:
            return "statistic"
        own, shape = self.by_path[path], self.model.var(path).shape
        stacked = max((len(use.view.picked) for use in own), default=0)
        is_matrix = sum(size > 1 for size in shape) - stacked > 1
        roles = {"bias" if use.op.name == "sub" and not is_matrix else use.role for use in own}
        return next((role for role in _ROLES if role in roles), "weight" if is_matrix else "scale")

    def gates(self, path: str) -> int:
        """The count of equal parts that a kernel's outputs are cut into."""
        return self._gates[path]

    @functools.cached_property
    def _gates(self) -> dict[str, int]:
        return {path: _equal_parts(own) for path, own in self.by_path.items()}

    def is_rate(self, path: str) -> bool:
        """Whether it is used only through `exp` or `softplus`."""
        return all(_makes_a_rate(use.op) for use in self.by_path[path])

    def feeds_a_product(self, path: str) -> bool:
        """Whether anything that is computed from parameters alone takes it to a product."""

        def passage(stop: Stop) -> View | None:
            made = stop.op.outputs[:1]
            is_own = self.model.origin(*made) == Origin.PARAMETERS and stop.op.name not in PRODUCTS
            return View.of(made[0].shape) if is_own else None

        var = self.model.var(path)
        ends = self.next_uses(var, View.of(var.shape), passage) if math.prod(var.shape) else ()
        return any(products.sums_over_something(end.op) for end in ends)

    def next_uses(self, var: Var, view: View, passage: Passage = lambda _: None) -> list[Stop]:
        """The operations that next do more with a variable than move it, and reach an output."""
        stops = self.follower.stops(var, view, passage)
        return [stop for stop in stops if stop.op in self.follower.live]

    def state_of(self, loop: Op) -> list[Var]:
        """What a step hands the next one to work on. A running total does not count."""
        pairs = zip(loop.carries(), loop.bodies[0].outputs, strict=False)
        users = self.follower.users
        return [
            new
            for old, new in pairs
            if self.model.origin(old) == Origin.DATA
            and any(
                op.name not in ("add", "scatter-add") and op is not loop for op, _ in users[old]
            )
        ]

    def _find(self, path: str) -> list[Use]:
        var, found = self.model.var(path), []
        if not math.prod(var.shape):
            return []
        for stop in self.follower.stops(var, View.of(var.shape), self._pass_parameter):
            if isinstance(stop.op.note, marks.Supplied):
                self.supplied.add(path)
            elif stop.op.name not in ("mark", "return"):
                found.append(self._read(Use(path, stop)))
        return [use for use in found if use.op in self.follower.live] or found

    def _read(self, use: Use) -> Use:
        name, origin = use.op.name, self.model.origin(*others(use.stop))
        if name in PRODUCTS and origin != Origin.PARAMETERS:
            products.read_product(use)
        elif products.is_lookup(use.stop):
            products.read_lookup(use)
        elif name in ("mul", "div"):
            products.read_scaling(use)
        elif name in ("add", "concatenate"):
            use.role = "bias" if name == "add" else "embedding"
        return use

    def _pass_parameter(self, stop: Stop) -> View | None:
        """Go on through whatever turns a parameter into another array that holds no data."""
        op, position, view = stop
        origin = self.model.origin(*others(stop))
        if products.is_lookup(stop):
            return products.slice_of_stack(stop, is_by_data=origin == Origin.DATA)
        if op.name == "concatenate":
            # Beside data, a vector that lies along the joined axis is still on its way to a sum.
            is_vector = real(view.pieces()) == view.axes[op.params["dimension"]] != ()
            return joined(stop) if origin != Origin.DATA or is_vector else None
        if origin == Origin.DATA or _makes_a_rate(op):
            return None
        if scaled := _through_a_constant(stop):
            return scaled
        match op.name, position:
            case ("add" | "complex", _) | ("sub" | "real" | "imag", 0):
                return as_output(stop).replace(is_traceable=False, factor=None)
            case ("mul" | "select_n", _) | ("div", 0):
                is_masked = any(distinct(var) == size_of(view.pieces()) > 1 for var in others(stop))
                return as_output(stop).replace(is_masked=view.is_masked or is_masked, factor=None)
            case "pad" | "fft", 0:
                return stretched(stop)
        return products.factored(stop) if origin == Origin.PARAMETERS else None

    def _find_statistics(self) -> set[str]:
        """Where no library marks them, a mean and a variance are known by lying side by side."""
        found: dict[str, dict[bool, str]] = collections.defaultdict(dict)
        for use in self:
            if use.path in self.model.unmarked and (use.op.name == "sub" or is_root(use.op)):
                found[use.path.rpartition("/")[0]][use.op.name == "sub"] = use.path
        pairs = (pair.values() for pair in found.values() if len(set(pair.values())) == 2)
        return {*self.model.statistics}.union(*pairs)

    def _settle_stacks(self, weights: list[Use]) -> None:
        """A stack that shares its input looks like a kernel with two output axes.

        It is a stack if the next layer is one of that length, as among experts. Under `vmap` it
        also is if any other weight is one of that length, or if every weight could be.
        """
        candidates = [use for use in weights if use.leading_output()]
        lengths = {piece.size for use in weights for piece in use.stack}
        mapped = {use for use in candidates if use.op.is_vmapped}
        all_alike = mapped == set(weights) and len({use.leading_output() for use in mapped}) == 1
        for use in candidates:
            is_known = size_of(use.leading_output()) in lengths
            use.is_doubtful = use in mapped and not (is_known or all_alike)
            if (use in mapped and not use.is_doubtful) or (is_known and self._feeds_a_stack(use)):
                use.stack_leading_output()

    def _feeds_a_stack(self, use: Use) -> bool:
        def elementwise(stop: Stop) -> View | None:
            is_alike = [var.shape for var in stop.op.outputs] == [
                stop.op.inputs[stop.position].shape
            ]
            return stop.view if is_alike and stop.op.name not in PRODUCTS else None

        ends = self.next_uses(use.op.outputs[0], use.result or use.view, elementwise)
        stacks = (later.stack for end in ends for later in self.by_op.get(end.op, ()))
        return size_of(use.leading_output()) in (size_of(stack) for stack in stacks if stack)

    def _follow_output(self, use: Use, result: View) -> None:
        def passage(stop: Stop) -> View | None:
            op, position, _ = stop
            if op.name == "concatenate":
                return joined(stop).replace(is_traceable=False)
            # What is also used elsewhere, as a residual stream is, is no longer this layer's sum.
            if len(self.follower.users[op.inputs[position]]) > 1:
                return None
            if op.name != "add":
                return _through_a_constant(stop)
            self.additions[op].append((use, stop))
            return as_output(stop).replace(is_traceable=False)

        output = use.op.outputs[0]
        use.ends = self.next_uses(output, result, passage)
        if use.role == "weight" and any(end.view.factor != 1 for end in use.ends):
            first, *more = self.next_uses(output, result, _through_a_constant)
            use.scaled = None if more or not self._is_layers_own(first) else first

    def _is_layers_own(self, end: Stop) -> bool:
        """Whether a factor before this is not that of attention, dropout, a cap or a branch."""
        meets = self.model.origin(*others(end)) if end.op.name != "return" else None
        if end.op.name in ("add", *PRODUCTS):
            return meets == Origin.PARAMETERS
        is_by_head = not all(piece.is_outer for piece in end.view.pieces())
        return not is_by_head and end.op.name not in ("select_n", "sin", "tanh")

    def _find_cells(self, weights: list[Use]) -> None:
        """A kernel is recurrent if a loop applies it to its state to get the next state."""
        shared: dict[Op, list[Use]] = collections.defaultdict(list)
        for use in weights:
            for loop in use.shared_over:
                shared[loop].append(use)
        for loop, inside in shared.items():
            fed_back = set(needed(loop.bodies[0].ops, self.state_of(loop)))
            inside = [use for use in inside if not fed_back.isdisjoint((use.op, *use.op.calls))]
            signals = {use: made_from(others(use.stop)[0], _KEEP_THE_STATE) for use in inside}
            cells = [use for use in inside if not signals[use].isdisjoint(loop.carries())]
            for use in inside if cells else ():
                use.cell = use if use in cells else use.cell or cells[-1]
        # A kernel may be applied to all steps at once, before the loop.
        for terms in self.additions.values():
            cell = next((use for use, _ in terms if use.cell is use), None)
            for use, _ in terms:
                use.cell = use.cell or cell
        for use in weights:
            if use.cell:
                self.cells[use.cell].append(use)

    def _place_bias(self, bias: Use) -> None:
        output = as_output(bias.stop)
        ends = self.next_uses(bias.op.outputs[0], output, _through_a_constant)
        bias.sets_a_rate = any(_makes_a_rate(end.op) for end in ends)
        varying = [i for i, axis in enumerate(output.axes) if real(axis)]
        terms = sorted(self.additions.get(bias.op, ()), key=lambda term: term[0].cell is term[0])
        for use, stop in terms:
            if all(real(as_output(stop).axes[index]) for index in varying):
                bias.layer, bias.cell = use, use.cell
                return
        if len(varying) > 1:  # a table of positions, say
            bias.role = "embedding"

    def _biases_attention(self, use: Use) -> bool:
        """Whether a table's values are added to data, and the sum goes into a softmax."""
        origin = self.model.origin(*others(use.stop))
        if use.role != "embedding" and (use.role, origin) != ("weight", Origin.CONSTANT):
            return False
        sums = [use.stop] * (use.op.name == "add")

        def passage(stop: Stop) -> View | None:
            sums.extend([stop] * (stop.op.name == "add"))
            is_passed = stop.op.name in ("add", "concatenate", "select_n") or factor_at(stop)
            return View.of(stop.op.outputs[0].shape) if is_passed else None

        output = use.op.outputs[0]
        ends = {end.op.name for end in self.next_uses(output, View.of(output.shape), passage)}
        is_added = any(self.model.origin(*others(stop)) == Origin.DATA for stop in sums)
        return is_added and ends >= {"reduce_max", "sub"}


def _equal_parts(own: list[Use]) -> int:
    """A GRU cuts two of its three gates from the third."""
    spans = {span for use in own if use.role == "weight" for span in use.spans}
    widths = [high - low for low, high in spans]
    if sum(widths) != 1 or min(widths).numerator != 1:
        return 1
    count = min(widths).denominator
    return count if count in (len(widths), 3) else 1


def _through_a_constant(stop: Stop) -> View | None:
    if not (factor := factor_at(stop)):
        return None
    return as_output(stop).replace(factor=stop.view.factor and stop.view.factor * factor)


def _makes_a_rate(op: Op) -> bool:
    return op.name in ("exp", "exp2") or any(
        call.params.get("name") in ("logaddexp", "softplus") for call in op.calls
    )
