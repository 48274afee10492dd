"""The part of a tokenizer that inputs carry with them."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import Tokenizer

from vlmlens._storage.values import storable

# Some tokenizers open every text with a space and drop it again when they decode. So a piece of text is always
# read or written after one of these, which is then taken off.
_CONTEXTS = ("\n", "a", "0", ".")


@storable
class Vocabulary:
    """Turns pieces of text into token ids and back, keeping their spaces.

    It is known by its content, so a copy that comes back from another process is the same vocabulary.
    """

    def __init__(self, definition: str, pad_id: int) -> None:
        self.definition = definition
        self.pad_id = pad_id
        self.digest = hashlib.sha256(definition.encode()).hexdigest()
        self.backend = Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.no_truncation()

    @staticmethod
    def of(tokenizer: Any) -> "Vocabulary":
        backend = tokenizer.backend_tokenizer
        backend.no_padding()  # transformers leaves the last call's settings here, and sets them anew for each call
        backend.no_truncation()
        return _shared_vocabulary(backend.to_str(), tokenizer.pad_token_id or 0)

    @cached_property
    def special_ids(self) -> set[int]:
        return {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def _stored(self) -> dict[str, Any]:
        return {"definition": self.definition, "pad_id": self.pad_id}

    def _fingerprinted(self) -> str:
        return self.digest

    def encode_after(self, context: str, text: str) -> list[int]:
        """The tokens that `text` adds after `context`.

        If the two would merge into one token, the context keeps its tokens and the text starts a new one,
        as it must when a model writes it.
        """
        for before in (context, *_CONTEXTS):
            known = self._encode(before)
            together = self._encode(before + text)
            if together[: len(known)] == known:
                return together[len(known) :]
        raise ValueError(f"The text {text!r} cannot be made to start a token; give its token ids.")

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        """The text that these tokens add to a longer one, with any space at its start."""
        text = self.backend.decode([*self._context_ids, *ids], skip_special_tokens=skip_special)
        return text.removeprefix(self._context_text)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each token's own text."""
        return [self.decode([token]) for token in ids]

    @cached_property
    def _context_ids(self) -> list[int]:
        return self._encode("a")

    @cached_property
    def _context_text(self) -> str:
        return self.backend.decode(self._context_ids)

    def _encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_vocabulary, (self.definition, self.pad_id)


@lru_cache(maxsize=8)
def _shared_vocabulary(definition: str, pad_id: int) -> Vocabulary:
    """One object for each vocabulary, however many batches a DataLoader's workers send."""
    return Vocabulary(definition, pad_id)
