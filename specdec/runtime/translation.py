"""Lets a model draft for a verifier that has another tokenizer, by matching their tokens' text.

Outside this runner every id is the verifier's, and a token is one row. So the drafter reads only the first part of a
token that it would have split, and never guesses one. That costs about one right guess in a hundred.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specdec.runtime.drafters import DraftRunner


class Translation(NamedTuple):
    to_drafter: np.ndarray  # for each of the verifier's tokens, the drafter's longest that it begins with
    to_verifier: np.ndarray  # for each of the drafter's, the verifier's with the same text, or else one past its last


def match_tokens(verifier_texts: Sequence[bytes], drafter_texts: Sequence[bytes]) -> Translation:
    """The texts are by token id, and empty for an unused one."""
    verifier_ids = {text: token_id for token_id, text in enumerate(verifier_texts) if text}
    drafter_ids = {text: token_id for token_id, text in enumerate(drafter_texts) if text}
    to_drafter = np.zeros(len(verifier_texts), np.int32)
    to_verifier = np.full(len(drafter_texts), len(verifier_texts), np.int32)
    for token_id, text in enumerate(verifier_texts):
        while text and text not in drafter_ids:
            text = text[:-1]
        to_drafter[token_id] = drafter_ids.get(text, 0)
    for text, token_id in drafter_ids.items():
        if text in verifier_ids:
            to_verifier[token_id] = verifier_ids[text]
    return Translation(to_drafter, to_verifier)


def token_texts(model: str, vocab_size: int) -> list[bytes]:
    from specdec.text.tokenizer import ModelTokenizer  # imports transformers, which other ranks do without

    tokenizer = ModelTokenizer(model)
    return [tokenizer.token_bytes(token_id) for token_id in range(vocab_size)]


class TranslatingRunner(DraftRunner):
    def __init__(self, translation: Translation, decoder: Any, *arguments: Any) -> None:
        self._to_drafter = decoder.kernels.upload(translation.to_drafter)
        self._to_verifier = decoder.kernels.upload(translation.to_verifier).long()
        super().__init__(decoder, *arguments, token_map=self._to_drafter.data_ptr())

    def _logits(self, hidden: Tensor) -> Tensor:
        """The tokens that the verifier lacks go to a spare column, which `adjust` rules out."""
        own = super()._logits(hidden)
        return own.new_full((len(own), self.table.vocab_size + 1), -math.inf).index_copy_(1, self._to_verifier, own)

    @property
    def _num_known_tokens(self) -> int:
        return self.table.vocab_size
