"""Matching labels that look the same, but that Unicode spells in different ways.

"ü" is one character in composed text, as keyboards type it. In decomposed text, such as the names
of files on macOS, it is "u" followed by a combining accent.
"""

import unicodedata
from collections.abc import Collection


def composed(text: str) -> str:
    """Return the text in Unicode's composed form, NFC."""
    return unicodedata.normalize("NFC", text)


def decomposed(text: str) -> str:
    """Return the text in Unicode's decomposed form, NFD."""
    return unicodedata.normalize("NFD", text)


class Spellings:
    """Gives all the spellings of a label the one that was known or met first.

    Labels are matched and never rewritten, so ``groups_`` holds what the user gave.
    """

    def __init__(self, known: Collection[str | int]) -> None:
        self._known = known
        self._by_composed: dict[str, str] = {}  # filled on first use, as most calls need none

    def match(self, label: str | int) -> str | int:
        """Return the spelling to use for a label. One that is known as it is stays so."""
        if not isinstance(label, str) or label in self._known:
            return label
        if not self._by_composed:
            texts = [each for each in self._known if isinstance(each, str)]
            self._by_composed = {composed(text): text for text in texts}
        return self._by_composed.setdefault(composed(label), label)
