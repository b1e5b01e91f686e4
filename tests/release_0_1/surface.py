"""The names that a program can use: commands, options, run-config keys and signatures."""

import dataclasses
import inspect
import tomllib

import typer

import fedchi2_flwr
from fedchi2_flwr import research
from fedchi2_flwr.cli.main import app
from tests.release_0_1.workspace import ROOT

MODULES = {"fedchi2_flwr": fedchi2_flwr, "research": research}


def commands():
    group = typer.main.get_command(app)
    return {name: _command(c) for name, c in {"fedchi2": group, **group.commands}.items()}


def _command(command):
    options, arguments = {}, []
    for parameter in command.params:
        kind = {"type": parameter.type.name, "required": parameter.required}
        if parameter.param_type_name == "argument":
            arguments.append(kind | {"nargs": parameter.nargs})
            continue
        kind |= {
            "multiple": parameter.multiple,
            "is_flag": parameter.is_flag,
            "choices": list(getattr(parameter.type, "choices", ())),
            "secondary": parameter.secondary_opts,
        }
        # Most of these are false or empty, and leaving them out keeps the record small.
        options |= {key: {k: v for k, v in kind.items() if v} for key in parameter.opts}
    return {"options": options, "arguments": arguments}


def flower_app():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    flower = settings["tool"]["flwr"]["app"]
    return {
        "config": flower["config"],
        "components": flower["components"],
        "scripts": settings["project"]["scripts"],
    }


def signatures():
    return {
        f"{prefix}.{name}": _described(getattr(module, name))
        for prefix, module in MODULES.items()
        for name in module.__all__
    }


def parameters(function):
    """Return each parameter's name, kind and default, which is None if it has none."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def fields(kind):
    return [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []


def bases(kind):
    """Name the ancestors that are public here, or in another package."""
    return [
        base.__name__
        for base in kind.__mro__[1:-1]
        if base.__name__ in fedchi2_flwr.__all__ or not (_is_ours(base) or _is_private(base))
    ]


def _is_private(kind):
    return kind.__name__.startswith("_") or "._repr_html" in kind.__module__


def _is_ours(kind):
    return kind.__module__.startswith("fedchi2_flwr")


def _described(thing):
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    names = sorted({n for c in filter(_is_ours, thing.__mro__) for n in vars(c) if n[0] != "_"})
    # scikit-learn adds setters of its own to an estimator's class.
    names = [n for n in names if not n.endswith("_request") and n not in fields(thing)]
    methods = [name for name in names if inspect.isroutine(getattr(thing, name))]
    return {
        "parameters": [] if issubclass(thing, Exception) else parameters(thing),
        "bases": bases(thing),
        "fields": fields(thing),
        "methods": {name: parameters(getattr(thing, name)) for name in methods},
        "attributes": [name for name in names if name not in methods],
    }
