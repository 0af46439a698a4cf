"""Errors that say where they happened and what was probably meant."""

import difflib
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager


@contextmanager
def located(place: str, *, always: bool = False, instead_of: Container[str] = ()) -> Iterator[None]:
    """Put `place` in front of any error raised inside: `always`, or if it has no place yet.

    It also replaces the places in `instead_of`, which name calls that the user did not make.
    """
    try:
        yield
    except Exception as error:
        earlier = vars(error).get("jaxnet_init_place")
        if always or earlier is None or earlier in instead_of:
            vars(error)["jaxnet_init_place"] = place
            match error:
                case ValueError(args=[str(message)]) | TypeError(args=[str(message)]):
                    rest = message if always else message.removeprefix(f"{earlier}: ")
                    error.args = (f"{place}: {rest}",)
                case _:
                    error.add_note(f"in {place}")
        raise


def listing(names: Sequence[object], most: int = 8) -> str:
    """Quote the first few names and count the rest."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def refuse_all(title: str, problems: Iterable[str], repair: str = "") -> None:
    """Raise one error with every problem, if there is any."""
    if lines := [f"  - {problem}" for problem in dict.fromkeys(problems)]:
        raise ValueError("\n".join([f"{title}:", *lines, repair]).rstrip())


def suggest(name: object, known: Iterable[str]) -> str:
    """Phrase the repair for a name that is not among `known`."""
    options = list(known)
    if near := difflib.get_close_matches(str(name), options):
        return f"did you mean {' or '.join(map(repr, near))}?"
    return f"choose from {listing(options, most=24)}" if options else "there are none"
