"""What the host keeps of a running sequence. It is touched only when something happens to that one."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from specdec.protocol.requests import Prompt, TokenizedRequest


@dataclass(eq=False)
class Sequence:
    """A drafter has a copy of it, with the prompt as that model runs it."""

    id: int
    row: int
    request: TokenizedRequest
    prompt: Prompt
    output_token_ids: np.ndarray  # its row of the table's, as far as the host has read them
    all_num_outputs: np.ndarray  # the table's
    page_hashes: list[bytes]  # of the prompt, if they are known
    num_choices: int  # that share its prefill
    # The router decides these three. See `NewSequence`.
    wants_prompt_logprobs: bool = False
    scored_from: int | None = None
    visible: np.ndarray | None = None
    num_scored_tokens: int = 0  # leading ones of the prompt, whose logprobs are known without running them
    memory: list[Tensor] = field(default_factory=list)  # that the device's records point into

    @property
    def num_output_tokens(self) -> int:
        return int(self.all_num_outputs[self.row])

    @property
    def length(self) -> int:
        return len(self.prompt) + self.num_output_tokens

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt = self.prompt.token_ids
        border = len(prompt)
        if stop <= border:
            return prompt[start:stop]
        return prompt[start:] + self.output_token_ids[start - border if start > border else 0 : stop - border].tolist()
