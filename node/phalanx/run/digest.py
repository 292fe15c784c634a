"""The digest by which a receipt names its run file. It is the same at sites that differ only in their own affairs."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

OWN_AFFAIRS = {
    "task": ("data", "decimal"),
    "network": ("nodes", "wait", "round_timeout", "patience", "lost_after_rounds", "lost_after_seconds", "use_proxy"),
    "training": ("evaluate_every", "device", "compare_alone"),
    "fill_in": ("memory_mb",),
}
SHARED = (
    "name",
    "seed",
    "steps",
    "rounds",
    "task",
    "network",
    "training",
    "aggregation",
    "fill_in",
    "privacy",
    "attack",
)
PLUG_INS = (("task", "name"), ("aggregation", "rule"), ("attack", "kind"))


def of(settings: dict[str, Any], members: Sequence[str]) -> str:
    """`settings` are those that differ from their defaults, so that a key added by a later release changes nothing."""
    rows = {peer["name"]: peer["rows"] for peer in settings.get("peers", ()) if "rows" in peer}
    shared = {key: settings[key] for key in SHARED if key in settings}
    for section, keys in OWN_AFFAIRS.items():
        shared[section] = {key: each for key, each in shared.get(section, {}).items() if key not in keys}
    for section, key in PLUG_INS:
        if key in shared.get(section, ()):
            shared[section][key] = shared[section][key].rpartition("/")[2]
    shared["task"]["options"] = _without_paths(shared["task"].get("options", {}))
    text = json.dumps({**shared, "members": members, "rows": rows}, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def _without_paths(value: Any) -> Any:
    """A task's options may name each site's own files: any text with a folder or an ending is taken for one."""
    if isinstance(value, dict):
        return {key: kept for key, each in value.items() if (kept := _without_paths(each)) not in (None, [], {})}
    if isinstance(value, list):
        return [kept for each in value if (kept := _without_paths(each)) is not None]
    if isinstance(value, str) and ((path := PureWindowsPath(value)).suffix or path.name != value):
        return None
    return value
