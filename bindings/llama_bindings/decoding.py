"""Turn tokens into text as they arrive."""

import codecs
import operator
from collections.abc import Callable


class Decoder:
    """One stream's text. A token can end in the middle of a character, which then waits here."""

    def __init__(self, piece: Callable[[int], bytes], errors: str) -> None:
        codecs.lookup_error(errors)  # a misspelt one would show only at the first broken byte
        self._piece = piece
        self._characters = codecs.getincrementaldecoder("utf-8")(errors)

    def add(self, token: int) -> str:
        """The whole characters that this token completes."""
        return self._characters.decode(self._piece(operator.index(token)))

    def finish(self) -> str:
        """End the stream, and give what `errors` makes of an unfinished character."""
        return self._characters.decode(b"", final=True)
