"""Helpers for comparing replies."""

from dataclasses import replace

from specdec import SpecdecError


def content(reply):
    """All of a reply that the promise covers."""
    return replace(reply, specdec=None, token_origins=[])


def run_all(engine, requests, **fields):
    replies = list(engine.generate_many([request | fields for request in requests]))
    assert not [reply for reply in replies if isinstance(reply, SpecdecError)]
    return replies


def accepted(replies):
    return sum(reply.specdec.accepted_tokens for reply in replies)
