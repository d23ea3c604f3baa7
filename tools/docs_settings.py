"""A griffe extension that shows a class with all its settings, including those that `**kwargs` passes to its bases."""

import griffe


class InheritedSettings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_) -> None:
        griffe.DataclassesExtension().on_package(pkg=pkg)  # it would otherwise write their constructors after this
        # Work everything out first, so that no class sees a base that has been changed already.
        found = [(cls, *settings_of(cls)) for cls in classes_in(pkg)]
        for cls, parameters, descriptions in found:
            if not parameters:
                continue
            cls.set_member("__init__", griffe.Function("__init__", parameters=with_self(parameters)))
            if cls.docstring and descriptions:
                rows = [row(parameter, descriptions.get(parameter.name, "")) for parameter in parameters]
                text = [part for part in sections_of(cls) if part.kind.value != "parameters"]
                cls.docstring.parsed = [*text, griffe.DocstringSectionParameters(rows)]


def classes_in(module):
    for member in module.members.values():
        if member.is_alias:
            continue
        if member.is_module:
            yield from classes_in(member)
        elif member.is_class:
            yield member


def settings_of(cls):
    """The parameters along the MRO, up to the first constructor without `**kwargs`. A subclass's own words win."""
    parameters, descriptions = {}, {}
    for base in (cls, *cls.mro()):
        for section in sections_of(base):
            if section.kind.value == "parameters":
                descriptions = {item.name: item.description for item in section.value} | descriptions
        if "__init__" not in base.members:
            continue
        own = list(base.members["__init__"].parameters)[1:]
        named = [parameter for parameter in own if parameter.kind is not griffe.ParameterKind.var_keyword]
        for parameter in named:
            parameters.setdefault(parameter.name, parameter)
        if len(named) == len(own):
            break
    return list(parameters.values()), descriptions


def sections_of(cls):
    # griffe would warn about each described setting that only a base declares.
    return cls.docstring.parse("google", warnings=False) if cls.docstring else []


def with_self(parameters):
    return griffe.Parameters(griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword), *parameters)


def row(parameter, description):
    return griffe.DocstringParameter(
        parameter.name, description=description, annotation=parameter.annotation, value=parameter.default
    )
