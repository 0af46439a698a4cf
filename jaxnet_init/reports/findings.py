"""Which faults are listed, and in what order: each cause once, and none of its effects."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.errors import listing
from jaxnet_init.reports.faults import blocks, weights
from jaxnet_init.reports.faults.evidence import Evidence, Fault
from jaxnet_init.reports.faults.gradients import Gradients
from jaxnet_init.reports.faults.signal import Signal
from jaxnet_init.reports.rows import Index, Rows

# So many faults of one kind, in the same part of different blocks, are told as one.
_MANY = 3


class Finding(NamedTuple):
    """A fault that would keep a model from training.

    Attributes:
        kind: the name of the fault, such as `"vanishing"`.
        path: the layer that causes it.
        slice: that layer's index in each stack around it.
        message: what is wrong, and what to change.
        source: the `file:line` of your own code, or None if it is not known.
    """

    kind: str
    path: str
    slice: Index
    message: str
    source: str | None = None


def causes(evidence: Evidence, more: Sequence[Fault] = ()) -> list[Fault]:
    """In execution order, with `more` that the statistics do not show."""
    with np.errstate(all="ignore"):
        signal = Signal(evidence)
        seen = [*(f for f in more if f.spoils), *signal.faults(), *blocks.faults(evidence)]
        forward = list(_independent([f for f in seen if f.row <= signal.first_broken]))
        apart = [*weights.faults(evidence), *(f for f in more if not f.spoils)]
        broken = signal.non_finite_output()
        is_overflowing = broken or any(f.kind in ("exploding", "non_finite") for f in forward)
        backward = [] if is_overflowing else Gradients(signal).faults(is_signal_sound=not forward)
    places: dict[object, Fault] = {}
    for fault in (*apart, *forward, *backward):
        # One odd kernel may show in several ways, but these have nothing to do with its size.
        kind = fault.kind if fault.kind in ("leak", "non_finite", "rate") else ""
        places.setdefault((fault.path, fault.slice, kind), fault)
    return [*sorted(places.values(), key=lambda fault: fault.row), *filter(None, [broken])]


def _independent(faults: Sequence[Fault]) -> Iterator[Fault]:
    is_spoilt, has_growth = False, any(fault.kind == "exploding" for fault in faults)
    for fault in sorted(faults, key=lambda fault: (fault.row, not fault.is_own)):
        # Attention saturates on a growing signal long before that is called large.
        if fault.is_own or not (is_spoilt or (has_growth and not fault.spoils)):
            yield fault
            is_spoilt |= fault.spoils


def findings(faults: Sequence[Fault], rows: Rows) -> list[Finding]:
    """With their messages and lines."""
    alike = collections.defaultdict[object, list[Fault]](list)
    for fault in faults:
        words = (re.sub(r"[\d.e+-]*\d", "", text) for text in (fault.name, fault.said))
        alike[fault.kind, *words].append(fault)
    others = {group[0]: group[1:] for group in alike.values() if len(group) >= _MANY}
    told = {fault for group in others.values() for fault in group}

    def finding(fault: Fault) -> Finding:
        names = [each.name for each in others.get(fault, ())]
        also = f" The same holds for {listing(names)}." if names else ""
        source = fault.source or (None if fault.site is None else rows.sources.get(fault.site))
        message = f"{fault.name} {fault.said} {fault.remedy}{also}"
        return Finding(fault.kind, fault.path, fault.slice, message, source)

    return [finding(fault) for fault in faults if fault not in told]
