"""The requests that `audit` and `timeline` render when the user gives none."""

from typing import Any

Request = dict[str, Any]

_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "Tell the weather of a town, in °C",
            "parameters": {
                "type": "object",
                "properties": {
                    "town": {"type": "string", "description": "Its name"},
                    "days": {"type": "integer", "description": "How many days ahead"},
                },
                "required": ["town"],
            },
        },
    }
]


def _says(role: str, content: Any, **more: Any) -> Request:
    return {"role": role, "content": content, **more}


def _calls(*arguments: str) -> list[Request]:
    """An assistant's calls, and their results. Some templates want ids of nine characters."""
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "forecast", "arguments": a}}
        for n, a in enumerate(arguments)
    ]
    results = [_says("tool", "Rain, 9 °C", tool_call_id=call["id"]) for call in calls]
    return [_says("assistant", "", tool_calls=calls), *results]


_HELLO, _ASKS = _says("user", "Hello!"), _says("user", "Will it rain in Tromsø?")
_SYSTEM = _says("system", "Answer briefly.")
_CALL = _calls('{"town": "Tromsø", "days": 2}')

CONVERSATIONS: dict[str, Request] = {
    "one question": {"messages": [_HELLO]},
    "a system message": {"messages": [_SYSTEM, _HELLO]},
    "several turns": {"messages": [_HELLO, _says("assistant", "Hi."), _ASKS]},
    "spaces and blank lines": {"messages": [_says("user", "  Two\n\nparagraphs.\n")]},
    "quotes, braces and other scripts": {"messages": [_says("user", '"{{ x }}" \\ <b> 字 🙂')]},
    "an empty message": {"messages": [_says("user", "")]},
    "content in parts": {"messages": [_says("user", [{"type": "text", "text": "Hello!"}])]},
    "earlier reasoning": {
        "messages": [_HELLO, _says("assistant", "Hi.", reasoning_content="A greeting."), _ASKS]
    },
    "thinking switched off": {
        "messages": [_HELLO],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "tools on offer": {"messages": [_ASKS], "tools": _TOOLS},
    "tools and a system message": {"messages": [_SYSTEM, _ASKS], "tools": _TOOLS},
    "a tool call and its result": {"messages": [_ASKS, *_CALL], "tools": _TOOLS},
    "two tool calls at once": {
        "messages": [_ASKS, *_calls('{"town": "Tromsø"}', '{"town": "Bergen"}')],
        "tools": _TOOLS,
    },
    "a turn after a tool call": {
        "messages": [_ASKS, *_CALL, _says("assistant", "Yes."), _says("user", "Thanks!")],
        "tools": _TOOLS,
    },
}
