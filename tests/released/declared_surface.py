"""Describes the public surface that the code declares. Each function gives a flat dict of names and descriptions."""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import re
import socket
import subprocess
from pathlib import Path
from unittest import mock

import click
from google.protobuf import descriptor_pb2
from google.protobuf.json_format import MessageToDict

import ctxcert
import ctxcert.v1
from tests.released import internals

PACKAGES = ["ctxcert", "ctxcert_agent", "ctxcert_aggregator", "ctxcert_cli"]
GO_MODULE = Path(__file__).parents[2] / "clients" / "go"

# Defaults depend on who asks, so they are read as an ordinary user with this environment.
_USER = {"XDG_CONFIG_HOME": "/config", "XDG_STATE_HOME": "/state", "SUDO_USER": "dana"}


def commands():
    """Describes every command, argument and flag."""
    with (
        mock.patch.dict(os.environ, _USER),
        mock.patch("os.geteuid", return_value=1000),
        mock.patch("os.path.lexists", return_value=False),
    ):
        return dict(_describe_command(internals.cli, "ctxcert", parent=None))


def _describe_command(command, path, parent):
    context = click.Context(command, parent, **command.context_settings)
    parameters = command.get_params(context)
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    options = [each for each in parameters if isinstance(each, click.Option)]
    required_arguments = sum(each.required for each in arguments)
    required_options = sorted(each.opts[-1] for each in options if each.required)
    yield path, f"needs {required_arguments} arguments and the options {required_options}"

    for position, argument in enumerate(arguments, 1):
        yield from _describe_parameter(argument, f"{path} argument {position}", context)
    for option in options:
        for flag in [*option.opts, *option.secondary_opts]:
            yield from _describe_parameter(option, f"{path} {flag}", context)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _describe_command(command.get_command(context, name), f"{path} {name}", context)


def _describe_parameter(parameter, name, context):
    default = parameter.get_default(context)
    if default == socket.gethostname():
        default = "HOST"
    if not isinstance(default, str | int | float | Path):
        default = None

    words = [_type_of(parameter), f"default {default}", f"values {parameter.nargs}"]
    if parameter.multiple:
        words.append("repeats")
    yield name, ", ".join(words)
    if parameter.envvar:
        yield f"{name} variable", str(parameter.envvar)
    for choice in getattr(parameter.type, "choices", ()):
        yield f"{name} {choice}", "choice"


def _type_of(parameter):
    kind = parameter.type
    if getattr(parameter, "is_flag", False):
        return "flag"
    if isinstance(kind, click.IntRange | click.FloatRange):
        return f"{kind.name} from {kind.min} to {kind.max}"
    if isinstance(kind, click.types.FuncParamType):
        return f"parsed {parameter.metavar or kind.name}"  # a private function's name may change; --help shows this
    return kind.name


def _source_nodes():
    for package in PACKAGES:
        for path in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            yield from ast.walk(ast.parse(path.read_text()))


def environment_variables():
    """Lists the variables that the source reads, by a literal name or through a constant."""
    constants = {}
    names = []
    for node in _source_nodes():
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            constants[ast.unparse(node.targets[0])] = node.value.value
        elif isinstance(node, ast.Call) and node.args and _reads_environment(node.func):
            names.append(node.args[0])
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("environ"):
            names.append(node.slice)

    found = {}
    for name in names:
        last_word = ast.unparse(name).rpartition(".")[2]
        variable = name.value if isinstance(name, ast.Constant) else constants.get(last_word)
        if variable:
            found[variable] = "read"
    return found


def _reads_environment(function):
    return ast.unparse(function).endswith(("environ.get", "environ.pop", "environ.setdefault", "getenv"))


def _generated_modules():
    names = [module.name for module in pkgutil.iter_modules(ctxcert.v1.__path__)]
    return [importlib.import_module(f"ctxcert.v1.{name}") for name in names]


def proto():
    """Describes every message, field, enum value, service and method."""
    found = {}
    for module in _generated_modules():
        if not module.__name__.endswith("_pb2"):
            continue
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in file.message_type:
            found.update(_describe_message(message, file.package))
        for enum in file.enum_type:
            found.update(_describe_enum(enum, file.package))
        for service in file.service:
            for method in service.method:
                found[f"{file.package}.{service.name}/{method.name}"] = _in_words(method)
    return found


def _describe_message(message, scope):
    name = f"{scope}.{message.name}"
    yield name, "message"
    for field in message.field:
        description = _in_words(field)
        if field.HasField("oneof_index"):
            description += f", oneof {message.oneof_decl[field.oneof_index].name}"
        yield f"{name}.{field.name}", description
    for nested in message.nested_type:
        yield from _describe_message(nested, name)
    for enum in message.enum_type:
        yield from _describe_enum(enum, name)


def _describe_enum(enum, scope):
    for value in enum.value:
        yield f"{scope}.{enum.name}.{value.name}", str(value.number)


def _in_words(descriptor):
    fields = MessageToDict(descriptor, preserving_proto_field_name=True)
    del fields["name"]
    fields.pop("oneof_index", None)  # it shifts when another oneof is added
    return ", ".join(f"{key} {value}" for key, value in sorted(fields.items()))


def config_keys():
    """Describes the type, limits and default of every key in the config and policy files."""
    found = {}
    for name, model in internals.CONFIG_MODELS.items():
        schema = model.model_json_schema()
        found.update(_describe_key(schema, name, schema.get("$defs", {})))
    return found


def _describe_key(schema, name, definitions):
    alternatives = [each for each in schema.get("anyOf", []) if each.get("type") != "null"]
    if alternatives:
        schema = schema | alternatives[0]
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]

    limits = ["type", "default", "required", "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "minItems"]
    yield name, ", ".join(f"{key} {schema[key]}" for key in limits if key in schema)
    for choice in schema.get("enum", []):
        yield f"{name} {choice}", "choice"
    for key, inner in schema.get("properties", {}).items():
        yield from _describe_key(inner, f"{name} {key}", definitions)
    for part, mark in (("items", "[]"), ("additionalProperties", "*")):
        if isinstance(schema.get(part), dict):
            yield from _describe_key(schema[part], f"{name} {mark}", definitions)


def python_exports():
    """Describes the exports of `ctxcert` with their signatures, and the names in `ctxcert.v1`."""
    found = {}
    for name in ctxcert.__all__:
        exported = getattr(ctxcert, name)
        found[f"ctxcert.{name}"] = type(exported).__name__
        if callable(exported):
            found.update(_describe_signature(exported, f"ctxcert.{name}"))
        if inspect.isclass(exported):
            found.update(_describe_members(exported, f"ctxcert.{name}"))

    for module in _generated_modules():
        for name, value in vars(module).items():
            is_own = not name.startswith(("_", "GRPC_", "first_version")) and not inspect.ismodule(value)
            if is_own:
                found[f"{module.__name__}.{name}"] = "name"
    return found


def _describe_members(cls, name):
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            yield f"{name}.{field.name}", "attribute"
    for member_name, member in inspect.getmembers(cls):
        if member_name.startswith("_"):
            continue
        if inspect.isroutine(member):
            yield from _describe_signature(member, f"{name}.{member_name}")
        else:
            yield f"{name}.{member_name}", "attribute"


def _describe_signature(function, name):
    signature = inspect.signature(function, eval_str=True)
    required = [each.name for each in signature.parameters.values() if each.default is each.empty]
    yield f"{name}()", f"needs {required}, gives {_without_modules(signature.return_annotation)}"
    for position, parameter in enumerate(signature.parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"position {position}"
        description = f"{place}, {_without_modules(parameter.annotation)}"
        if parameter.default is not parameter.empty:
            description += f", default {parameter.default!r}"
        yield f"{name}({parameter.name})", description


def _without_modules(annotation):
    """Writes a type without the modules that define its parts, since those may move."""
    return re.sub(r"(\w+\.)+", "", inspect.formatannotation(annotation))


def go_exports():
    """Describes the Go module's path and exported names."""
    program = Path(__file__).with_name("go_exports.go")
    argv = ["go", "run", program, GO_MODULE, GO_MODULE / "ctxcertpb"]
    found = json.loads(subprocess.check_output(argv, cwd=program.parent))
    boilerplate = (".Descriptor", ".EnumDescriptor", ".ProtoMessage", ".ProtoReflect", ".Reset")
    found = {name: description for name, description in found.items() if not name.endswith(boilerplate)}
    found["module"] = (GO_MODULE / "go.mod").read_text().split()[1]
    return found


SECTIONS = {
    "commands": commands,
    "environment": environment_variables,
    "proto": proto,
    "config": config_keys,
    "python": python_exports,
    "go": go_exports,
}
