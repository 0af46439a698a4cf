"""Load a PyTorch module's weights into a JAX model, with no list of names."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.initialize import draw_table
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.queries import resolve
from jaxnet_init.core.selectors import Where, as_selectors, last_matches
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.graph.traced import trace_call
from jaxnet_init.porting import in_torch
from jaxnet_init.porting.compare import compare_runs, require_values
from jaxnet_init.porting.distances import Pool, as_floats, output_error
from jaxnet_init.porting.events import Recording
from jaxnet_init.porting.in_jax import Machine
from jaxnet_init.porting.inventory import Inventory
from jaxnet_init.porting.options import ALL_ROWS, Option
from jaxnet_init.porting.search import Search
from jaxnet_init.weights.leftovers import covering_globs
from jaxnet_init.weights.names import ALSO
from jaxnet_init.weights.pretrained import Pretrained
from jaxnet_init.weights.steps import spell, step, without_idle

_MOST_SHOWN = 12


def port(
    spec: Spec,
    module: PyTree,
    *args: PyTree,
    skip: Where = (),
    ignore: str | Sequence[str] = (),
    run: in_torch.Run | None = None,
) -> Pretrained:
    """Return a `Pretrained` with the module's weights, whose names and layouts were found for you.

    It runs the two models side by side, and returns only if their outputs agree, on `args` and on
    a variation of them. Otherwise the error names the first layer that differs. The module runs in
    evaluation mode, and is left as it was. Print the result to see which tensor went where.

    Args:
        spec: a spec or an adopted model, which may be abstract.
        module: a live `torch.nn.Module`.
        args: example inputs, in the JAX model's form. They should vary, as real data does.
        skip: selectors for parameters to draw instead, such as a new head. What goes into the
            skipped layers is then checked in place of the output.
        ignore: globs of the module's tensors that may be left over.
        run: `run(module, *args)` calls the module, with `args` as tensors. By default they are
            passed in order, with channels first if the module starts with a convolution. The first
            tensor of floats in the result counts.
    """
    with located("port"):
        require_values(args)
        in_torch.check_module(module, "module")
        outline = Outline.of(as_module(spec, "spec"))
        rules = [(selector, True) for selector in as_selectors(skip, "skip")]
        skipped = last_matches(rules, outline.stored_sites(), "skip")
        table = resolve(outline.params | outline.statistics, None)
        machine = _abstract_machine(spec, outline, table, args)
        for path in skipped:
            machine.set(machine.params[path], np.zeros(table[path].shape))
        record = functools.partial(
            in_torch.record, module, run=run, may_move=machine.may_move_channels
        )
        # An example of ones would hide most mistakes.
        examples = sorted(
            [args, _varied(args)], key=lambda each: _is_plain(Arrays.of(each).arrays[0])
        )

        with in_torch.prepared(module, telling=True):
            recording = record(examples[0])
        tolerance = max(machine.tolerance, recording.tolerance)
        inventory = Inventory(recording, dict(module.named_parameters(remove_duplicate=False)))
        _feed(machine, examples[0])
        wanted = {path: param for path, param in table.items() if path not in skipped}
        search = Search(machine, wanted, inventory, recording.output, tolerance)
        left, spare = _left_over(search, inventory, ignore, bool(skipped))
        del recording, inventory
        if search.unmatched:
            raise _refusal("no tensor of the module fits some parameters", search, left)

        ported = _pretrained(spec, module, search.chosen, table, skip, [*spare, *left])
        loaded = Outline(ported, "loaded")
        found = resolve(loaded.params | loaded.statistics, None)
        for path in wanted:
            machine.set(
                machine.params[path], draw_table({path: found[path]}, jax.random.key(0), {})[path]
            )
        for example in examples:
            with in_torch.prepared(module):
                theirs = record(example)
            _feed(machine, example)
            if not _agrees(machine, theirs, list(skipped), tolerance):
                verdict = compare_runs(machine, theirs).text()
                raise _refusal(f"the models do not agree.\n\n{verdict}\n", search, left)
        if search.ambiguous or search.unconfirmed:
            raise _refusal(
                f"the example does not show which tensors {listing(search.ambiguous + search.unconfirmed)} take; "
                "pass longer or more varied inputs, or skip them",
                search,
                left,
            )
        if left:
            repair = f"ignore=[{listing(covering_globs(left, _names_in(search.chosen)))}]"
            raise _refusal(
                f"the outputs agree, but tensors are left over; pass {repair}", search, left
            )
    return ported


def _abstract_machine(
    spec: Spec, outline: Outline, table: Table, args: Sequence[PyTree]
) -> Machine:
    def abstract(paths: Table) -> PyTree:
        shapes = {
            path: jax.ShapeDtypeStruct(table[path].shape, table[path].dtype) for path in paths
        }
        return outline.nest(shapes) if shapes else {}

    # With a GPU's default products, a wrong tensor could pass for rounding.
    with jax.default_matmul_precision("highest"):
        options = {"state": abstract(outline.statistics)}
        return Machine(trace_call(spec, abstract(outline.params), args, options))


def _feed(machine: Machine, args: Sequence[PyTree]) -> None:
    for slot, array in zip(machine.data, Arrays.of(tuple(args)).arrays, strict=True):
        if not slot.var.is_key:
            machine.set(slot, array)


def _is_plain(array: Array) -> bool:
    return len(np.unique(np.ravel(array)[:4096])) <= 2


def _varied(args: Sequence[PyTree]) -> Sequence[PyTree]:
    """Other inputs in the same ranges. After the first, what looks like a mask stays."""
    split, random = Arrays.of(tuple(args)), np.random.default_rng(0)

    def varied(position: int, array: Array) -> Array:
        if not np.issubdtype(working_dtype(array.dtype), np.number) or (
            position and _is_plain(array)
        ):
            return array
        values = as_floats(array)
        if checks.is_float(array.dtype):
            noise = (values.std() or 1.0) * random.standard_normal(values.shape)
            return (values + noise).astype(array.dtype)
        high = max(values.max(initial=0), 1) + 1
        return random.integers(min(values.min(initial=high), high - 2), high, values.shape).astype(
            array.dtype
        )

    return split.skeleton.filled([varied(*each) for each in enumerate(split.arrays)])


def _left_over(
    search: Search, inventory: Inventory, ignore: str | Sequence[str], has_skip: bool
) -> tuple[list[str], list[str]]:
    """The parameters that nothing took in full: those that are a fault, and those that are not."""
    paths = Paths(name.replace(".", "/") for name in inventory.held)
    ignored: set[str] = set()
    for glob in checks.one_or_several(checks.text)(ignore, "ignore"):
        if not (found := paths.matching(glob.replace(".", "/"))):
            raise ValueError(f"{glob!r} in ignore matches no tensor; see the module's state_dict()")
        ignored.update(path.replace("/", ".") for path in found)
    needed = 0
    for name in _names_in(search.chosen):
        needed |= inventory.held[name].upstream
    left = [h for h in inventory.held.values() if h.bit and search.taken(h.name) != ALL_ROWS]
    # The module's own head comes after all that was taken.
    spare = [
        h.name for h in left if h.name in ignored or (has_skip and h.use and not h.bit & needed)
    ]
    return [held.name for held in left if held.name not in spare], spare


def _names_in(chosen: Mapping[str, Option]) -> list[str]:
    return [
        name for option in chosen.values() for family in option.families for name in family.names
    ]


def _pretrained(
    spec: Spec,
    module: PyTree,
    chosen: Mapping[str, Option],
    table: Table,
    skip: Where,
    ignore: Sequence[str],
) -> Pretrained:
    rename, layout = {}, {}
    for path in filter(chosen.__contains__, table):
        option, shape = chosen[path], table[path].slice_shape
        rename[path] = ALSO.join(family.template for family in option.families)
        steps = without_idle(option.steps, option.shapes)
        blank = np.broadcast_to(0, option.shapes[0])
        is_plain = (
            len(option.shapes) == 1 and len(steps) < 2 and all(s.name == "transpose" for s in steps)
        )
        if not (
            is_plain
            and blank.transpose(steps[0].numbers if steps else range(blank.ndim)).shape == shape
        ):
            steps = sum((step("read", *each) for each in option.shapes), ()) + steps
        layout[path] = spell(steps)
    options = {"rename": rename, "layout": layout, "skip": skip, "ignore": tuple(ignore)}
    return Pretrained(spec, module.state_dict(), **options)


def _agrees(machine: Machine, theirs: Recording, skipped: Sequence[str], tolerance: float) -> bool:
    """Whether the outputs do, or else all that goes into the skipped layers."""
    if output_error(machine.get(machine.output), theirs.output) <= tolerance:
        return True
    drawn = sum(machine.params[path].upstream for path in skipped)
    nodes = [node for node in machine.nodes if node.outputs and node.outputs[0].upstream & drawn]
    slots = [s for n in nodes for s in n.inputs if machine.is_data(s) and not s.upstream & drawn]
    pool = Pool((event.value, event) for event in theirs.events if event.value is not None)
    gaps = [pool.distance(machine.get(slot)) for slot in slots if slot.upstream]
    return bool(gaps) and max(gaps) <= 10 * tolerance


def _refusal(reason: str, search: Search, left: Sequence[str]) -> ValueError:
    pairs = [f"{path} = {option.families[0].template}" for path, option in search.chosen.items()]
    parts = {
        f"Matched {len(pairs)} parameters": pairs,
        "No tensor was found for": search.unmatched,
        "Nothing took": left,
    }
    lines = (f"{title}: {listing(names, _MOST_SHOWN)}" for title, names in parts.items() if names)
    return ValueError("\n".join([reason, *lines]))
