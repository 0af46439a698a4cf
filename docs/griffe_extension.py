"""Show the reference what reading the source misses: the constructors that specs get at import."""

import dataclasses
import inspect
import re
import textwrap

import griffe

from docs import public
from jaxnet_init.base.values import show


class Constructors(griffe.Extension):
    """Give each public class its constructor, and list each argument under its own name."""

    def on_package(self, *, pkg: griffe.Module, **_: object) -> None:
        for path, thing in public.objects().items():
            if not public.is_definition(path, thing):
                module, name = path.rsplit(".", 1)
                pkg.modules_collection[module].set_member(name, _value(name, thing))
                continue
            member = pkg.modules_collection[f"{thing.__module__}.{thing.__name__}"]
            parameters = map(_parameter, public.arguments(thing))
            if member.is_class:
                constructor = griffe.Parameters(griffe.Parameter("self"), *parameters)
                member.set_member("__init__", griffe.Function("__init__", parameters=constructor))
            else:  # the source has the names of private constants as defaults
                member.parameters = griffe.Parameters(*parameters)
            member.docstring.value = _docstring(thing)

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if func.docstring:
            func.docstring.value = _with_examples(func.docstring.value)


def _value(name: str, thing: object) -> griffe.Attribute:
    is_second_name = isinstance(thing, type) or inspect.isroutine(thing)
    text = (
        f"Another name for `{show(thing)}`."
        if is_second_name
        else "Pass it as it is, without calling it."
    )
    return griffe.Attribute(name, docstring=griffe.Docstring(text))


def _parameter(argument: inspect.Parameter) -> griffe.Parameter:
    is_placeholder = argument.default is dataclasses.MISSING or argument.default is ...
    default = "..." if is_placeholder else show(argument.default)
    annotation = inspect.formatannotation(argument.annotation, quote_annotation_strings=False)
    return griffe.Parameter(
        argument.name,
        annotation=None if argument.annotation is argument.empty else annotation,
        kind=griffe.ParameterKind[argument.kind.name.lower()],
        default=None if argument.default is argument.empty else default,
    )


def _docstring(thing: public.Documented) -> str:
    """The docstring with inherited fields too, all in the order of the signature."""
    text, described = inspect.getdoc(thing), public.descriptions(thing)
    taken = [each.name for each in public.arguments(thing) if each.name in described]
    others = [name for name in public.entries(text) if name not in taken]
    sections = "".join(
        f"\n\n{title}:\n" + "".join(f"    {name}: {described[name]}\n" for name in names)
        for title, names in {"Args": taken, "Attributes": others}.items()
        if names
    )
    prose = public.SECTION.sub("", text)
    end = re.search(r"^(Returns:|Raises:|>>>)|\Z", prose, re.MULTILINE).start()
    return _with_examples(f"{prose[:end].rstrip()}{sections}\n\n{prose[end:]}")


def _with_examples(text: str) -> str:
    """Markdown would take a bare `>>>` for a quotation."""
    prose, prompt, examples = text.partition("\n>>>")
    return f"{prose}\nExamples:{textwrap.indent(prompt + examples, '    ')}" if prompt else text
