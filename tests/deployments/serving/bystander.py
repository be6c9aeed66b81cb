"""The stream that runs beside whatever a test does to the server."""

from tests.streams import Stream


class Bystander(Stream):
    """All ask the same, so one that is no longer than an earlier one needs no plain decoding of its own."""

    def __init__(self, client, plain_tokens):
        super().__init__(client, 0, model="single")
        self._plain_tokens = plain_tokens

    @property
    def tokens(self):
        return [(entry.token_id, entry.logprob) for entry in self._logprobs]

    def check(self):
        self.finish()
        tokens = self.tokens
        if len(tokens) > len(self._plain_tokens):
            super().check()
            self._plain_tokens += tokens[len(self._plain_tokens) :]
        assert tokens == self._plain_tokens[: len(tokens)]
