"""Faults of residual blocks, attention, routers and the head. The next norm hides most of them."""

import math
from collections.abc import Iterator

import numpy as np

from jaxnet_init.reports.faults import remedies
from jaxnet_init.reports.faults.evidence import Evidence, Fault, fault_at
from jaxnet_init.reports.rows import GaugeRow

_MOST_SPREAD, _LEAST_ENTROPY = 4.0, 0.25  # of attention's logits, and of its weights
_LEAST_STEP_STD = 0.05
# A branch's size over that of its shortcut, and over that of the later branches.
_SWAMPS, _DROWNS_LATER, _SWAMPS_ALONE = 20.0, 8.0, 1e3
_BUSIEST = 0.9
_MOST_OVER_CHANCE = 2.0


def faults(evidence: Evidence) -> Iterator[Fault]:
    yield from _saturated(evidence)
    yield from _rank_collapse(evidence)
    yield from _swamping(evidence)
    yield from _collapsed_routers(evidence)
    yield from _overconfident(evidence)
    yield from _one_class(evidence)


def _at(row: GaugeRow, kind: str, said: str, remedy: str) -> Fault:
    return fault_at(row, row.after, kind, said, remedy)


def _from_param(evidence: Evidence, kind: str, at: int, effect: str) -> Fault:
    said = f"is {evidence.gains[at]:.2g} times the usual size, and so {effect}."
    return evidence.at_param(kind, at, said, remedies.for_param(evidence.rows.params[at].label))


def _saturated(evidence: Evidence) -> Iterator[Fault]:
    table = evidence.tables["attention"]
    is_saturated = (table["logit_std"] > _MOST_SPREAD) & (table["entropy"] < _LEAST_ENTROPY)
    for i in np.flatnonzero(is_saturated):
        row = evidence.rows.gauges["attention"][i]
        said = (
            f"has attention logits of spread {table['logit_std'][i]:.2g}, "
            f"and {table['entropy'][i]:.0%} of the entropy of even weights"
        )
        if (at := evidence.oddest(evidence.members(row), only_large=True)) is not None:
            yield _from_param(evidence, "saturated", at, f"{row.label} {said}")
        elif (excess := row.factor * math.sqrt(row.size)) > 1.5:
            remedy = f"Divide the logits by {excess:.3g}, so that their factor is 1 / √{row.size}."
            yield _at(row, "saturated", f"{said}.", remedy)._replace(is_own=True)
        else:
            remedy = "Its parameters have the usual sizes, so normalise what it takes."
            yield _at(row, "saturated", f"{said}.", remedy)


def _rank_collapse(evidence: Evidence) -> Iterator[Fault]:
    apart, rows = evidence.tables["attention"]["step_std"], evidence.rows.gauges["attention"]
    alike = np.flatnonzero(apart < _LEAST_STEP_STD)
    # If the first attention sees steps that are alike, the example may have no others.
    if not len(alike) or not apart[0] > 2 * _LEAST_STEP_STD:
        return
    last = alike[0]
    cause = rows[int(np.argmax(apart[:last] / apart[1 : last + 1]))]
    said = f"makes all steps alike: at {rows[last].label} they differ by only {apart[last]:.1%}."
    is_in_branch = any(set(cause.paths) & set(s.paths) for s in evidence.rows.gauges["streams"])
    remedy = (
        "Scale its branch down, or look after it for what is added to all steps alike."
        if is_in_branch
        else "Add each attention's input to its output."
    )
    yield _at(cause, "rank_collapse", said, remedy)._replace(row=rows[last].after, spoils=True)


def _swamping(evidence: Evidence) -> Iterator[Fault]:
    table, rows = evidence.tables["streams"], evidence.rows.gauges["streams"]
    ratios = table["branch"] / table["shortcut"]
    for i in np.flatnonzero((ratios > _SWAMPS) & (table["shortcut"] > 0)):
        # A first branch may well outweigh a small embedding, if the later ones keep up with it.
        later = table["branch"][i + 1 :]
        drowns = not len(later) or table["branch"][i] > _DROWNS_LATER * np.median(later)
        row, effect = rows[i], f"adds {ratios[i]:.2g} times the residual stream to it"
        owners = [n for at in evidence.members(row) if (n := evidence.owner(at)) is not None]
        inside = evidence.rows.layers[max(min(owners, default=row.after) - 1, 0) : row.after]
        own = [at for layer in inside if layer.branch for at in layer.params]
        at = evidence.oddest(own, only_large=True)
        is_gross = at is not None and evidence.gains[at] > _SWAMPS
        if not (drowns or is_gross or ratios[i] > _SWAMPS_ALONE):
            continue
        if at is not None:
            fault = _from_param(evidence, "swamping", at, f"its branch {effect}")
        else:
            remedy = (
                f"Its parameters have the usual sizes, so divide the branch by {ratios[i]:.2g}."
            )
            fault = _at(row, "swamping", f"ends a branch that {effect}.", remedy)
        yield fault._replace(spoils=True)


def _collapsed_routers(evidence: Evidence) -> Iterator[Fault]:
    table = evidence.tables["routers"]
    for i in np.flatnonzero(table["busiest"] > _BUSIEST):
        row = evidence.rows.gauges["routers"][i]
        own = evidence.members(row)
        layer = evidence.rows.layers[evidence.owner(own[0]) or 0]
        # With few tokens, chance alone could send them all one way.
        if layer.size / row.size * math.log(row.size) < 20:
            continue
        said = f"sends {table['busiest'][i]:.0%} of the tokens to one of its {row.size} experts."
        if is_own := evidence.oddest(own) is not None:
            remedy = remedies.for_layer(layer)
        else:
            remedy = "Its parameters have the usual sizes, so subtract the mean from what it takes."
        yield _at(row, "router_collapse", said, remedy)._replace(is_own=is_own)


def _overconfident(evidence: Evidence) -> Iterator[Fault]:
    loss, chance, rows = evidence.loss, evidence.chance, evidence.rows.layers
    heads = [
        i for i, row in enumerate(rows) if row.has_weights and evidence.layers["grad_mean_abs"][i]
    ]
    if not (loss and chance and heads and 0 < _MOST_OVER_CHANCE * chance < loss < math.inf):
        return
    i, size = heads[-1], evidence.sizes[heads[-1]]
    effect = f"the loss is {loss:.3g}, where equal logits would give {chance:.3g}"
    if i >= evidence.judged:
        return
    if (at := evidence.oddest(rows[i].params, only_large=True)) is not None:
        yield _from_param(evidence, "overconfident", at, effect)
        return
    remedy = f"Divide the logits by {size:.2g}." if size > 2 else "Remove the factor on the logits."
    yield evidence.at_layer("overconfident", i, f"gives logits for which {effect}.", remedy)


def _one_class(evidence: Evidence) -> Iterator[Fault]:
    rows = evidence.rows.layers
    for site in evidence.rows.one_class if rows else ():
        before = [
            i for i, row in enumerate(rows) if row.params and (site is None or row.site < site)
        ]
        where = " in the loss" * (site is None)
        said = f"is followed{where} by a softmax over one class, which is always 1."
        fault = evidence.at_layer(
            "one_class", (before or [0])[-1], said, "Use a sigmoid, or another axis."
        )
        yield fault._replace(site=fault.site if site is None else site, spoils=True, is_own=True)
