"""Find the JSON objects that a program prints: alone, in a list, in lines or among other text."""

import json
import re
from collections.abc import Iterator
from typing import Any

_START = re.compile(r'\{\s*"')


def split_at_objects(text: str) -> Iterator[str | dict[str, Any]]:
    """The outermost objects, and the text around them."""
    decoder, told, position = json.JSONDecoder(), 0, 0
    while start := _START.search(text, position):
        try:
            found, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            position = max(error.pos, start.end())
        except (RecursionError, ValueError):  # too deep, or a number too long, to be a reply
            break
        else:
            yield from (text[told : start.start()], found)
            told = position
    yield text[told:]
