"""Load a PyTorch module's weights into a JAX model, with no list of names."""

import functools
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.progress import progress
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.initialize import draw_table
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.queries import resolve
from jaxnet_init.core.selectors import Where, as_selectors, last_matches
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.graph.traced import trace_call
from jaxnet_init.porting import in_torch
from jaxnet_init.porting.compare import compare_runs
from jaxnet_init.porting.distances import Pool, output_error
from jaxnet_init.porting.events import Recording
from jaxnet_init.porting.examples import Example, as_example, examples_from
from jaxnet_init.porting.in_jax import Machine
from jaxnet_init.porting.inventory import Inventory
from jaxnet_init.porting.options import ALL_ROWS
from jaxnet_init.porting.search import Search
from jaxnet_init.weights.leftovers import covering_globs
from jaxnet_init.weights.parametrized import is_part_of_a_kernel
from jaxnet_init.weights.pretrained import Pretrained, is_adapter
from jaxnet_init.weights.sources import covered_by

_MOST_SHOWN = 12


def port(
    spec: Spec,
    module: PyTree,
    *args: PyTree,
    skip: Where = (),
    ignore: str | Sequence[str] = (),
    run: in_torch.Run | None = None,
    **inputs: PyTree,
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
        inputs: side inputs. A PyTorch module, or `run`, gets them as tensors under the same names.
    """
    with located("port"):
        example = as_example(args, inputs)
        in_torch.check_module(module, "module")
        porter = _Porter(as_module(spec, "spec"), module, example, skip, ignore, run)
        return porter.checked()


class _Porter:
    """Searches at construction."""

    def __init__(
        self,
        spec: Spec,
        module: PyTree,
        example: Example,
        skip: Where,
        ignore: str | Sequence[str],
        run: in_torch.Run | None,
    ) -> None:
        self._spec, self._module, self._skip, self._run = spec, module, skip, run
        outline, rules = Outline.of(spec), [(each, True) for each in as_selectors(skip, "skip")]
        self._skipped = list(last_matches(rules, outline.stored_sites(), "skip"))
        table = resolve(outline.params | outline.statistics, None)
        self._table = {path: param for path, param in table.items() if path not in self._skipped}
        self._machine = machine = _abstract_machine(spec, outline, table, example)
        for path in self._skipped:
            machine.set(machine.params[path], np.zeros(table[path].shape))
        self._examples = examples_from(example)

        names, parameters = in_torch.tensors_of(module), dict(module.named_parameters())
        ignored = _ignored(ignore, names)
        self._advice = list(_unlike_wrappers(self._table, [n for n in names if n not in ignored]))
        telling = [n for n in names if n not in ignored and (n in parameters or "running" in n)]
        recording = self._record(self._examples[0], telling)
        inventory = Inventory(recording, parameters)
        self._tolerance = max(machine.tolerance, recording.tolerance)
        self._search = Search(machine, self._table, inventory, recording.output, self._tolerance)
        self._is_telling = self._agrees(recording)
        self._left, self._spare = self._left_over(inventory, ignored)

    def checked(self) -> Pretrained:
        """The result, once it has loaded and run as the module does."""
        if self._search.unmatched:
            raise self._refusal("no tensor of the module fits some parameters")
        ported, machine = self._pretrained(), self._machine
        loaded = Outline(ported, "loaded")
        table = resolve(loaded.params | loaded.statistics, None)
        for path in progress(self._table, "port: loading"):
            array = draw_table({path: table[path]}, jax.random.key(0), {})[path]
            machine.set(machine.params[path], array)
        for example in progress(self._examples, "port: checking"):
            if not self._agrees(theirs := self._record(example)):
                report = compare_runs(machine, theirs).text()
                raise self._refusal(f"the models do not agree.\n\n{report}\n")
        if self._left:
            globs = listing(covering_globs(self._left, self._taken_names()))
            raise self._refusal(
                f"the outputs agree, but tensors are left over; pass ignore=[{globs}]"
            )
        if doubtful := self._search.doubtful or ([] if self._is_telling else list(self._table)):
            raise self._refusal(
                f"the example does not show which tensors {listing(doubtful)} take; "
                "pass longer or more varied inputs, or skip them"
            )
        return ported

    def _record(self, example: Example, telling: Sequence[str] = ()) -> Recording:
        """Give both models these inputs, and run the module."""
        machine = self._machine
        for slot, array in zip(machine.data, Arrays.of(example).arrays, strict=True):
            if not slot.var.is_key:
                machine.set(slot, array)
        with in_torch.prepared(self._module, telling):
            return in_torch.record(self._module, example, self._run, machine.may_move_channels)

    def _agrees(self, theirs: Recording) -> bool:
        """Whether the outputs do, or else all that goes into the skipped layers."""
        machine = self._machine
        if output_error(machine.get(machine.output), theirs.output) <= self._tolerance:
            return True
        drawn = sum(machine.params[path].upstream for path in self._skipped)
        nodes = [node for node in machine.nodes if node.outputs[0].upstream & drawn]
        slots = [
            s for n in nodes for s in n.inputs if machine.is_data(s) and not s.upstream & drawn
        ]
        pool = Pool((e.value, e) for e in theirs.events if slots and e.value is not None)
        gaps = [pool.distance(machine.get(slot)) for slot in slots if slot.upstream]
        return bool(gaps) and max(gaps) <= 10 * self._tolerance

    def _left_over(self, inventory: Inventory, ignored: set[str]) -> tuple[list[str], list[str]]:
        """The parameters that nothing took in full: those that are a fault, and the others."""
        upstream = (inventory.held[name].upstream for name in self._taken_names())
        needed = functools.reduce(int.__or__, upstream, 0)
        left = [
            h for h in inventory.held.values() if h.bit and self._search.taken(h.name) != ALL_ROWS
        ]
        # The module's own head comes after all that was taken.
        heads = {h.name for h in left if self._skipped and h.use and not h.bit & needed}
        names, spare = [held.name for held in left], ignored | heads
        return [n for n in names if n not in spare], [n for n in names if n in spare]

    def _taken_names(self) -> list[str]:
        families = (family for option in self._search.chosen.values() for family in option.families)
        return [name for family in families for name in family.names]

    def _pretrained(self) -> Pretrained:
        chosen = {path: self._search.chosen[path] for path in self._table}
        return Pretrained(
            self._spec,
            self._module.state_dict(),
            layout={path: o.layout(self._table[path].slice_shape) for path, o in chosen.items()},
            rename={path: option.rename for path, option in chosen.items()},
            skip=self._skip,
            ignore=(*self._spare, *self._left),
        )

    def _refusal(self, reason: str) -> ValueError:
        pairs = [f"{path} = {option.rename}" for path, option in self._search.chosen.items()]
        parts = {
            f"Matched {len(pairs)} parameters": pairs,
            "No tensor was found for": self._search.unmatched,
            "Nothing took": self._left,
        }
        lines = (
            f"{title}: {listing(names, _MOST_SHOWN)}" for title, names in parts.items() if names
        )
        return ValueError("\n".join([reason, *self._advice, *lines]))


def _abstract_machine(spec: Spec, outline: Outline, table: Table, example: Example) -> Machine:
    def abstract(paths: Table) -> PyTree:
        shapes = {
            path: jax.ShapeDtypeStruct(table[path].shape, table[path].dtype) for path in paths
        }
        return outline.nest(shapes) if shapes else {}

    # With a GPU's default products, a wrong tensor could pass for rounding.
    with jax.default_matmul_precision("highest"):
        options = {"state": abstract(outline.statistics), **example.named}
        return Machine(trace_call(spec, abstract(outline.params), example.args, options))


def _ignored(ignore: str | Sequence[str], names: Collection[str]) -> set[str]:
    globs, problems = checks.one_or_several(checks.text)(ignore, "ignore"), list[str]()
    covered = covered_by(globs, names, problems)
    if problems:
        raise ValueError(problems[0])
    return covered


def _unlike_wrappers(table: Table, names: Collection[str]) -> Iterator[str]:
    """Kernels that only one model computes from other tensors. No layout can make up for that."""
    added = {param._service.name for param in table.values() if param._service}
    for wrapper, part in (("WeightNorm", "norm"), ("SpectralNorm", "u")):
        theirs = [name for name in names if is_part_of_a_kernel(name, part)]
        if theirs and part not in added:
            yield (
                f"The module has {listing(theirs, 3)}; put jx.{wrapper} around the spec, with "
                "where= for those kernels. jx.merge then gives the plain model"
            )
    if any(map(is_adapter, table.values())) and not any("lora" in name for name in names):
        yield "The module has no adapters; port the plain spec, and put jx.LoRA around the result"
