"""Convert a model's settings to and from the plain data that a snapshot holds."""

import dataclasses
from typing import Any

from ..delegation import MECHANISMS, Mechanism
from ..errors import SnapshotError
from ..parsing import names
from ..schema.limits import Limits


def encode_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments as JSON, except the device. Code is represented by its name."""
    mechanism = arguments["mechanism"]
    classes = arguments["classes"]
    module = arguments["module"]
    options = {key: _get_code_name(value) if callable(value) else value for key, value in vars(mechanism).items()}
    return {key: value for key, value in arguments.items() if key != "device"} | {
        "mechanism": {"name": _get_code_name(mechanism), **options},
        "hidden": list(arguments["hidden"]),
        "classes": classes and [names.encode_name(label) for label in classes],
        "columns": [[names.encode_name(name), kind] for name, kind in (arguments["columns"] or {}).items()],
        "positive": names.encode_name(arguments["positive"]),
        "limits": dataclasses.asdict(arguments["limits"]),
        "module": None if module is None else _get_code_name(module),
    }


def _get_code_name(code: object) -> str:
    return getattr(code, "__name__", type(code).__name__)


def decode_settings(state: dict[str, Any], module: object, mechanism: Mechanism | None) -> dict[str, Any]:
    """Return the constructor's arguments for a saved model, with the `module` and `mechanism` that the user passed."""
    if model_class := state.get("model_class"):
        raise SnapshotError(f"the snapshot was saved by {model_class}, not by LiquidClassifier: use {model_class}.load")
    if "settings" not in state:
        raise SnapshotError("the snapshot contains no LiquidClassifier: load it with the class that saved it")
    settings = dict(state["settings"])
    options = dict(settings["mechanism"])
    name = options.pop("name")
    if (settings["module"] is None) != (module is None):
        raise SnapshotError(f"the snapshot was made with module={settings['module']}: load it with the same")
    if mechanism is None and (name not in MECHANISMS or state["has_code"]):
        raise SnapshotError(f"the snapshot's {name} has code of your own: pass it again as mechanism=")
    if mechanism is not None and _get_code_name(mechanism) != name:
        raise SnapshotError(f"the snapshot was made with {name}, and cannot be loaded with {_get_code_name(mechanism)}")
    return settings | {
        "mechanism": mechanism or MECHANISMS[name](**options),
        "classes": [names.decode_name(label) for label in settings["classes"] or ()],
        "columns": {names.decode_name(name): kind for name, kind in settings["columns"]},
        "positive": names.decode_name(settings.get("positive")),
        "limits": Limits(**settings["limits"]),
        "module": module,
    }
