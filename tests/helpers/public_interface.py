"""Describing the public signatures and command options as JSON data, and comparing two of them."""

import inspect
import pkgutil

import typer

import vidinterp as vi

DOCUMENTED_IMPORTS = [
    "vidinterp:Video.frames",
    "vidinterp:Video.stream",
    "vidinterp.apps.notebook:Page",
    "vidinterp.apps.notebook:Page.figure",
    "vidinterp.apps.notebook:Page.note",
    "vidinterp.apps.notebook:Page.table",
    "vidinterp.apps.notebook:find",
    "vidinterp.apps.notebook:published",
    "vidinterp.data.tables:read_table",
]


def describe_function(function):
    """Each parameter's facts, by name. A missing fact is one that callers cannot rely on."""
    parameters = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            parameters[parameter.kind.name] = {"default": "empty"}
            continue
        facts = parameters[parameter.name] = {}
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts["position"] = index
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts["keyword"] = True
        if parameter.default is not parameter.empty:
            facts["default"] = repr(parameter.default)
    return parameters


def describe_command(command):
    """As `describe_function`. An option has an entry for each spelling."""
    parameters = {}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        facts = {"nargs": parameter.nargs, "multiple": parameter.multiple}
        if not parameter.required:
            facts["default"] = str(parameter.default)
        if parameter in arguments:
            parameters[parameter.name] = facts | {"position": arguments.index(parameter)}
        else:
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                parameters[spelling] = facts | {"flag": parameter.is_flag}
    return parameters


def describe_interface(app):
    interface = {}
    for name in [*(f"vidinterp:{name}" for name in vi.__all__), *DOCUMENTED_IMPORTS]:
        value = pkgutil.resolve_name(name)
        is_exception = isinstance(value, type) and issubclass(value, Exception)
        interface[name] = {} if is_exception else describe_function(value)
    for name, command in typer.main.get_command(app).commands.items():
        interface[f"vidinterp {name}"] = describe_command(command)
    return interface


def find_breaking_changes(old_interface, new_interface):
    """A message for each difference that breaks a caller of `old_interface`."""
    changes = [f"{name} is removed" for name in old_interface if name not in new_interface]
    for name in sorted(old_interface.keys() & new_interface.keys()):
        old, new = old_interface[name], new_interface[name]
        for parameter, facts in old.items():
            if parameter not in new or not facts.items() <= new[parameter].items():
                changes.append(f"{name}: {parameter} was {facts}, and is {new.get(parameter)}")
        for parameter, facts in new.items():
            if parameter not in old and "default" not in facts:
                changes.append(f"{name}: the new parameter {parameter} is required")
    return changes
