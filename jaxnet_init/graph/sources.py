"""The user's line of code behind an operation."""

from jax.extend.core import JaxprEqn

from jaxnet_init.base.lines import is_users
from jaxnet_init.graph.jaxprs import Call


def source_of(step: Call) -> str | None:
    """`file:line`, of the innermost of the user's calls that led to it."""
    return next(filter(None, (_own_line(each.eqn) for each in (step, *step.calls[::-1]))), None)


def _own_line(eqn: JaxprEqn) -> str | None:
    # JAX reuses the trace of a jitted function, so the frames around that are of its first call.
    for frame in getattr(eqn.source_info.traceback, "frames", ()):
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
        if is_users(frame.file_name):
            return f"{frame.file_name}:{frame.line_num}"
    return None
