"""Streams that stay open for as long as a test disturbs their server."""

import threading

from tests.waiting import eventually

_TOKENS_AFTERWARDS = 60


class Stream:
    """Read on a thread of its own. It has no end but its model's context, which must be long."""

    def __init__(self, client, seed, **fields):
        self._client = client
        self._request = {"prompt": f"Stream {seed}", "seed": seed, "ignore_eos": True, "logprobs": True} | fields
        self._logprobs = []
        self._error = None
        self._wanted = float("inf")
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        eventually(lambda: self._logprobs or self._error, 120)

    def finish(self):
        """Reads some more, and leaves."""
        self._wanted = min(self._wanted, len(self._logprobs) + _TOKENS_AFTERWARDS)
        self._reader.join(200)
        if self._error:
            raise self._error
        assert len(self._logprobs) >= self._wanted

    def check(self):
        """That no token was lost, repeated or changed."""
        self.finish()
        plain = self._client.generate(**self._request | {"speculation": "off", "max_tokens": len(self._logprobs)})
        assert _tokens(self._logprobs) == _tokens(plain.logprobs)

    def _read(self):
        chunks = self._client.stream(**self._request)
        try:
            while len(self._logprobs) < self._wanted:
                self._logprobs += next(chunks).logprobs
        except Exception as error:
            self._error = error
        chunks.close()


def check_all(streams):
    for stream in streams:
        stream.finish()
    for stream in streams:
        stream.check()


def _tokens(logprobs):
    return [(entry.token_id, entry.logprob) for entry in logprobs]
