"""Read a server's replies: find an error, and take out what differs in every one."""

import json
from typing import Any

from llama_bisect.inputs.files import split_at_objects

_TIMES = {"created", "created_at", "completed_at", "timings", "time_ms"}
_BUILD = {"system_fingerprint", "build_info"}
_IDS = {"id", "call_id", "item_id", "tool_call_id", "media_marker"}


def _is_passing(key: str, value: Any) -> bool:
    is_made_up = key in _IDS and isinstance(value, str)  # a token's id is a number
    return is_made_up or key in _TIMES or key in _BUILD


def _lasting(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _lasting(item) for key, item in value.items() if not _is_passing(key, item)}
    return list(map(_lasting, value)) if isinstance(value, list) else value


def first_error(output: bytes) -> str:
    parts = split_at_objects(output.decode(errors="backslashreplace"))
    errors = [part["error"] for part in parts if isinstance(part, dict) and part.get("error")]
    return json.dumps(errors[0], ensure_ascii=False)[:300] if errors else ""


def without_passing_fields(output: bytes) -> bytes:
    """Each JSON object is written anew with a line for each field, so that a diff shows which."""
    parts = [
        json.dumps(_lasting(part), indent=1, sort_keys=True, ensure_ascii=False)
        if isinstance(part, dict)
        else part
        for part in split_at_objects(output.decode(errors="backslashreplace"))
    ]
    return "".join(parts).encode(errors="backslashreplace")
