"""Helpers for comparing replies."""

from dataclasses import replace

from specdec import SpecdecError
from specdec.api.reply import join


def content(reply):
    """All of a reply that the promise covers."""
    return replace(reply, specdec=None, token_origins=[])


def join_by_choice(chunks):
    by_index = {}
    for chunk in chunks:
        by_index.setdefault(chunk.index, []).append(chunk)
    return [join(by_index[index]) for index in sorted(by_index)]


def run_all(engine, requests, **fields):
    replies = list(engine.generate_many([request | fields for request in requests]))
    assert not [reply for reply in replies if isinstance(reply, SpecdecError)]
    return replies


def accepted(replies):
    return sum(reply.specdec.accepted_tokens for reply in replies)
