"""The names and flags that the manual shows, as lines of a name, a tab and its shape, and what would break their users.

    fleet.teardown:destroy       function(fleet, identifier, listener=..., *, if_exists=...)
    fleet.update:Deployed.record value
    slipway up #1                required value many
    slipway ls --status          value many {pending,deployed}

As a script it describes whichever Slipway its Python imports.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import inspect
import sys
from enum import Enum
from functools import cached_property
from inspect import Parameter, Signature
from unittest import mock

import pydantic
import typer.main

# The names on the last release's Python page. `Class.*` stands for every field of the class.
DOCUMENTED = {
    "components.progress": "Message.kind Message.stage Message.text Message.data",
    "components.submission": (
        "Submission SubmissionArgs SubmissionArgs.file SubmissionArgs.spec SubmissionArgs.from_record "
        "SubmissionArgs.platform SubmissionArgs.submission_id SubmissionArgs.hf_token SubmissionArgs.api_key "
        "SubmissionArgs.active SubmissionArgs.update_source SubmissionArgs.from_file SubmissionArgs.from_config"
    ),
    "fleet.channels": "update_channel Routed.outputs Routed.record",
    "fleet.core": "Fleet Fleet.entries Fleet.entry Entry.status Entry.probe",
    "fleet.expiry": "due expire Due.action Due.spared Due.done",
    "fleet.gc": "collect Orphan.*",
    "fleet.platform": "up preview destroy",
    "fleet.promotion": "promote roll_back_channel",
    "fleet.teardown": "destroy Teardown.status Teardown.reason Selector Selector.select Selector.objection",
    "fleet.update": "update set_active roll_back revive Deployed.outputs Deployed.record",
    "submission.errors": "SlipwayError RefusedError",
    "submission.platform": "Platform Platform.*",
    "submission.reading": "read_submission read_platform",
    "submission.spec": "Spec Spec.* GenerationParams GenerationParams.*",
}
_PROGRAMS = {"python -m quantize": ("quantize.command", [[]]), "python -m serving": ("serving.__main__", [])}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def listing():
    return {name: shape_of(name) for name in _python_names()} | command_lines()


def breaks(released):
    commands = {name: shape for name, shape in released.items() if name.startswith(("slipway", *_PROGRAMS))}
    found = command_breaks(commands, command_lines())
    for name, shape in released.items():
        if name in commands:
            continue
        try:
            found += [f"{name}: {problem}" for problem in shape_breaks(shape, shape_of(name))]
        except (ImportError, AttributeError) as error:
            found.append(f"{name}: is gone ({error})")
    return found


def shape_of(name):
    module_name, _, path = name.partition(":")
    module = importlib.import_module(module_name)
    outer, _, member = path.partition(".")
    found = getattr(module, outer)
    if member:
        return _member_shape(found, member)
    if inspect.isclass(found):
        return f"class{_constructor(found)}"
    has_signature = inspect.isroutine(found) and not inspect.isbuiltin(found)
    return _callable_shape("function", found) if has_signature else "value"


def shape_breaks(old, new):
    (old_kind, _, old_rest), (new_kind, _, new_rest) = old.partition("("), new.partition("(")
    widened = (old_kind, new_kind) in {("method", "classmethod"), ("function", "class")}
    if old_kind != new_kind and not widened:
        return [f"was a {old_kind} and is now a {new_kind}"]
    problems = list(_call_breaks(_parameters(f"({old_rest}"), _parameters(f"({new_rest}"))) if old_rest else []
    return [f"{'; '.join(problems)}: was {old}, is {new}"] if problems else []


def _call_breaks(old, new):
    """Why some call that `old` accepted would fail, or mean something else."""
    kinds = {each.kind for each in new}
    positions = [each for each in new if each.kind in _POSITIONAL]
    named = {each.name: each for each in new if each.kind in _NAMED}
    had_positions = sum(each.kind in _POSITIONAL for each in old)
    always_given = set()
    for index, was in enumerate(old):
        if was.kind in _VARIADIC:
            if was.kind not in kinds or (was.kind is Parameter.VAR_POSITIONAL and len(positions) > had_positions):
                yield f"{was} no longer takes the rest"
            continue
        now = named.get(was.name) if was.kind in _NAMED else next(iter(positions[index:]), None)
        if now is None:
            yield f"{was.name} is gone"
            continue
        if was.kind in _POSITIONAL and positions[index : index + 1] != [now]:
            yield f"{was.name} is no longer at position {index + 1}"
        if was.default is Parameter.empty:
            always_given.add(now.name)
    for now in new:
        if now.default is Parameter.empty and now.kind not in _VARIADIC and now.name not in always_given:
            yield f"{now.name} is now required"


def _parameters(text):
    return list(inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters.values())


def _text(parameters):
    bare = [
        Parameter(each.name, each.kind, default=each.empty if each.default is each.empty else ...)
        for each in parameters
    ]
    return str(Signature(bare)).replace("=Ellipsis", "=...")


def _callable_shape(kind, function, skipped=0):
    prefix = "async " if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function) else ""
    return prefix + kind + _text(list(inspect.signature(function).parameters.values())[skipped:])


def _constructor(cls):
    if issubclass(cls, pydantic.BaseModel):
        return _text(
            Parameter(
                field.alias or name, Parameter.KEYWORD_ONLY, default=Parameter.empty if field.is_required() else 0
            )
            for name, field in cls.model_fields.items()
        )
    # Those of enums, protocols and built-in bases are Python's own, and vary with its version.
    if issubclass(cls, Enum) or getattr(cls, "_is_protocol", False):
        return "()"
    try:
        return _text(inspect.signature(cls).parameters.values())
    except ValueError:
        return "(message, /)" if issubclass(cls, BaseException) else "()"


def _member_shape(cls, name):
    if name in _fields(cls):
        return "value"
    found, declared = getattr(cls, name), inspect.getattr_static(cls, name, None)
    if isinstance(declared, classmethod | staticmethod):
        return _callable_shape("classmethod", found)
    is_method = inspect.isroutine(found) and not isinstance(declared, cached_property)
    return _callable_shape("method", found, skipped=1) if is_method else "value"


def _fields(cls):
    if issubclass(cls, pydantic.BaseModel):
        return list(cls.model_fields)
    if issubclass(cls, Enum):
        return list(cls.__members__)
    return [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def _python_names():
    for module, paths in DOCUMENTED.items():
        for path in paths.split():
            outer, _, member = path.partition(".")
            if member == "*":
                cls = getattr(importlib.import_module(module), outer)
                yield from (f"{module}:{outer}.{field}" for field in _fields(cls))
            else:
                yield f"{module}:{path}"


def command_lines():
    lines = dict(_typer_lines("slipway", typer.main.get_command(importlib.import_module("cli.main").app)))
    for program, (module, arguments) in _PROGRAMS.items():
        lines |= _argparse_lines(program, _parser_of(importlib.import_module(module).main, arguments))
    return lines


def command_breaks(old, new):
    found = []
    for name, shape in old.items():
        if name not in new:
            found.append(f"{name}: is gone")
        elif not _accepts_as_much(shape, new[name]):
            found.append(f"{name}: was {shape}, is {new[name]}")
    for name, shape in new.items():
        if name not in old and shape.startswith("required") and name.rpartition(" ")[0] in old:
            found.append(f"{name}: is new, and required")
    return found


def _accepts_as_much(old, new):
    (old, _, old_choices), (new, _, new_choices) = (shape.rstrip("}").partition(" {") for shape in (old, new))
    lost, gained = set(old.split()) - set(new.split()), set(new.split()) - set(old.split())
    has_choices = not new_choices or set(old_choices.split(",")) <= set(new_choices.split(","))
    return lost <= {"required"} and gained <= {"many"} and has_choices


def _option_shape(required, takes_value, many, choices):
    words = ["required"] * required + ["value" if takes_value else "flag"] + ["many"] * many
    return " ".join(words + (["{" + ",".join(choices) + "}"] if choices else []))


def _typer_lines(name, command):
    yield name, "command"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        many = each.multiple or each.nargs == -1
        choices = [getattr(choice, "value", choice) for choice in each.type_descriptor.choices or ()]
        shape = _option_shape(each.required, not getattr(each, "is_flag", False), many, choices)
        for word in [f"#{arguments.index(each) + 1}"] if each in arguments else [*each.opts, *each.secondary_opts]:
            yield f"{name} {word}", shape
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from _typer_lines(f"{name} {word}", below)


def _argparse_lines(name, parser):
    yield name, "command"
    arguments = [each for each in parser._actions if not each.option_strings]
    for each in parser._actions:
        shape = _option_shape(each.required, each.nargs != 0, each.nargs in ("*", "+"), each.choices)
        for word in each.option_strings or [f"#{arguments.index(each) + 1}"]:
            yield f"{name} {word}", shape


class _Parsing(BaseException):
    pass


def _parser_of(main, arguments):
    """Stops `main` as it begins to parse. Its help would not do, which leaves out hidden flags."""

    def stop(parser, *_, **__):
        raise _Parsing(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop):
            main(*arguments)
    except _Parsing as parsing:
        return parsing.args[0]
    raise AssertionError(f"{main.__module__} does not use argparse")


if __name__ == "__main__":
    sys.stdout.writelines(f"{name}\t{shape}\n" for name, shape in listing().items())
