"""Describes as plain data what programs can rely on, and finds what a later description has lost."""

import argparse
import ast
import importlib
import inspect
import textwrap
from unittest import mock

import torch

PACKAGES = ("aimdo", "quant", "quant.ops", "runtime")
_PLAIN = (str, int, float, bool, type(None))


def _parameters(function):
    """Each as Python writes it, but for a default that is an object or a sentence, whose text may change."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(name[0] == "*" for name in described):
            described.append("*")
        default = repr(parameter.default) if isinstance(parameter.default, _PLAIN) else "..."
        default = "..." if " " in default else default
        described.append(
            stars + parameter.name + ("" if parameter.default is parameter.empty else f"={default}")
        )
    return f"({', '.join(described)})"


def _attributes(cls):
    """Those that it declares, and those that its methods set on `self`."""
    assigned = {
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
        if isinstance(node, ast.Attribute)
        and getattr(node.value, "id", "") == "self"
        and isinstance(node.ctx, ast.Store)
    }
    return assigned | vars(cls).keys() | inspect.get_annotations(cls).keys()


def _class(cls):
    members = {f"is a {base.__name__}": "yes" for base in cls.__mro__[1:] if issubclass(base, Exception)}
    own = [base for base in cls.__mro__ if base.__module__.startswith("paged_quant")]
    for name in sorted({name for base in own for name in _attributes(base)}):
        member = getattr(cls, name, None)
        if name.startswith("_") and name != "__init__":
            continue
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        members[name] = _parameters(member) if is_method else "attribute"
    return members


def _exported(value):
    if inspect.isclass(value):
        return _class(value)
    if inspect.isfunction(value):
        return _parameters(value)
    if isinstance(value, tuple | dict):
        return dict.fromkeys(value, "member")
    return value if isinstance(value, _PLAIN) else "attribute"


def python_names():
    modules = {package: importlib.import_module(f"paged_quant.{package}") for package in PACKAGES}
    return {
        f"{package}.{name}": _exported(getattr(module, name))
        for package, module in modules.items()
        for name in module.__all__
    }


def _arguments(parser):
    described, positions = {}, 0
    for action in parser._actions:
        facts = {"takes": str(action.nargs), "choices": dict.fromkeys(action.choices or (), "member")}
        facts["required"] = action.required
        if isinstance(action.default, _PLAIN):
            facts["default"] = action.default
        if isinstance(action, argparse._SubParsersAction):
            facts["choices"] = {name: _arguments(_command(name)) for name in action.choices}
        positions += not action.option_strings
        described |= dict.fromkeys(action.option_strings or [f"argument {positions}"], facts)
    return described | {"required": sum(action.required for action in parser._actions)}


def _parser(*words):
    """`main` keeps its parser to itself, so it is stopped where it would parse."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value = argparse.Namespace(run=lambda _: 0)
        importlib.import_module("paged_quant.cli.main").main(list(words))
    return parse.call_args.args[0]


def _command(name):
    (commands,) = (each for each in _parser(name)._actions if isinstance(each, argparse._SubParsersAction))
    return commands.choices[name]


def command_line():
    return _arguments(_parser())


def nodes(object_info):
    """Inputs and outputs go by position, as saved workflows do. A menu of files differs between machines."""
    described = {}
    for name, node in object_info.items():
        if node["category"] != "paged_quant":
            continue
        inputs = []
        for group in ("required", "optional"):
            for key in node["input_order"].get(group, ()):
                kind, options = node["input"][group][key]
                facts = {"name": key, "type": kind, "group": group}
                facts |= {limit: options[limit] for limit in ("default", "min", "max") if limit in options}
                if kind == "COMBO" and "_name" not in key and key not in ("file", "type"):
                    facts["choices"] = dict.fromkeys(options["options"], "member")
                inputs.append(facts)
        described[name] = {
            "inputs": dict(enumerate(inputs)),
            "required": len(node["input_order"].get("required", ())),
            "outputs": dict(enumerate(node["output"])),
            "is_output": node["output_node"],
        }
    return described


def fields(value):
    """The fields of an answer and their JSON types. A list is described by its first item."""
    if isinstance(value, dict):
        return {key: fields(item) for key, item in value.items()}
    if isinstance(value, list):
        return {"items": fields(value[0])} if value else {}
    return {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}[type(value)]


def fingerprint(values):
    """Weighted sums of each row and column, which a change of any one value moves."""
    matrix = values.double().reshape(len(values), -1)
    rows, columns = (torch.arange(size, dtype=torch.float64).cos() / 2 + 1 for size in matrix.shape)
    return torch.cat([matrix @ columns, rows @ matrix])


def _takes_the_same_calls(old, new):
    def split(text):
        names = [name for name in text[1:-1].split(", ") if name]
        end = next((index for index, name in enumerate(names) if name[0] == "*"), len(names))
        return names[:end], [name for name in names[end:] if name != "*"]

    def keeps(before, after):
        return after == before or after.startswith(before + "=")

    (old_places, old_rest), (places, rest) = split(old), split(new)
    later = places[len(old_places) :] + rest
    added = [name for name in later if not any(keeps(before, name) for before in old_rest)]
    return (
        len(places) >= len(old_places)
        and all(map(keeps, old_places, places))
        and all(any(keeps(before, name) for name in later) for before in old_rest)
        and all("=" in name or name[0] == "*" for name in added)
    )


def losses(old, new, path=""):
    """What `old` promises and `new` does not keep. Adding a name or requiring less loses nothing."""
    if isinstance(old, dict) and isinstance(new, dict):
        new = {str(key): value for key, value in new.items()}
        gone = [f"{path}/{key} is gone" for key in old if key not in new]
        return gone + [
            loss for key in old if key in new for loss in losses(old[key], new[key], f"{path}/{key}")
        ]
    if path.endswith("/required"):
        return [] if new <= old else [f"{path} was {old}, and is {new}"]
    are_signatures = all(isinstance(text, str) and text.startswith("(") for text in (old, new))
    is_kept = old == new or (old, new) == ("required", "optional")
    is_kept = is_kept or (are_signatures and _takes_the_same_calls(old, new))
    return [] if is_kept else [f"{path} was {old}, and is {new}"]
