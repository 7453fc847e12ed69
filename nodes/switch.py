"""The switch and the options that it gives to the loaders. They belong to the server, not to a browser."""

from __future__ import annotations

import functools
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from .. import quant
from .host.options import ATTENTION_MODES
from .host.server import folders

#: Each is an input of our loaders, with its values, the default first.
OPTIONS: dict[str, tuple[str, ...]] = {"matmul": quant.MATMUL_MODES, "attention": ATTENTION_MODES}

_VARIABLE = "PAGED_QUANT_TAKE_OVER"

log = logging.getLogger("paged_quant")


def checked(settings: Any) -> dict[str, Any]:
    """Some of the settings, from a request, a prompt or the file. Raises `ValueError` for a wrong one."""
    if not isinstance(settings, Mapping):
        raise ValueError('The settings must be an object, such as {"take_over": true}.')
    for name, value in settings.items():
        if name == "take_over":
            if not isinstance(value, bool):
                raise ValueError(f"take_over is {json.dumps(value)}. Give true or false.")
        elif name not in OPTIONS:
            raise ValueError(f"{name!r} is no setting. They are: take_over, {', '.join(OPTIONS)}.")
        elif value not in OPTIONS[name]:
            raise ValueError(f"{name} is {json.dumps(value)}. Choose one of: {', '.join(OPTIONS[name])}.")
    return dict(settings)


def settings_by_value() -> dict[str, dict[str, str]]:
    """For each value that an option has, the settings that give it to every option that has it."""
    values = (value for values in OPTIONS.values() for value in values)
    return {value: {name: value for name in OPTIONS if value in OPTIONS[name]} for value in values}


@functools.cache
def current() -> dict[str, Any]:
    settings = {"take_over": False, **{name: values[0] for name, values in OPTIONS.items()}, **_saved()}
    text = os.environ.get(_VARIABLE, "").strip()
    if text in ("0", "1"):
        settings["take_over"] = text == "1"
    elif text:
        log.warning("PagedQuant ignores %s=%s. Set it to 1 or 0.", _VARIABLE, text)
    return settings


def options_in_effect() -> dict[str, str]:
    """What stock loaders are given now, which is nothing while the switch is off."""
    settings = current()
    return {name: settings[name] for name in OPTIONS} if settings["take_over"] else {}


def change(settings: Any) -> None:
    """Saves only what the user set, so that the environment's choice does not outlive the variable."""
    changes, path = checked(settings), folders.settings_path()
    unfinished = path.with_suffix(".partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished.write_text(json.dumps(_saved() | changes, indent=2) + "\n", encoding="utf-8")
    unfinished.replace(path)
    current().update(changes)


def _saved() -> dict[str, Any]:
    path = folders.settings_path()
    try:
        return checked(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        log.warning("PagedQuant ignores %s (%s). Set the switch again in the Pages tab.", path, error)
        return {}
