"""Schemas that dead-end, crash, stall or bloat the grammar engine."""

import pytest

from benchmarks.hard_requests import linked_arrays, optional_properties
from specdec import Engine
from specdec.api.reply import join
from specdec.api.request import make_request
from specdec.errors import InvalidRequestError
from specdec.runtime import grammar
from specdec.runtime.matchers import Matchers
from specdec.sandbox import Sandbox
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.replies import content
from tests.schemas import DEAD_ENDS
from tests.waiting import eventually

STREAM = {"prompt": "Once", "max_tokens": 240, "ignore_eos": True, "seed": 0, "speculation": "off"}


def outcome(engine, **request):
    """The tokens that were streamed, and how the stream ended."""
    token_ids = []
    try:
        for chunk in engine.stream(**request):
            token_ids += chunk.token_ids
    except InvalidRequestError as error:
        return token_ids, str(error)
    return token_ids, chunk.finish_reason


def with_regex(regex, **fields):
    return {"prompt": "Once", "structured_outputs": {"regex": regex}, "max_tokens": 4, "seed": 0} | fields


def limit_masks(engine, monkeypatch, seconds):
    engine.generate(**with_regex("a"))  # a verifier is sent its limits with its first step
    monkeypatch.setattr(engine._workers["verifier"]._worker._grammars, "max_seconds", seconds)


@pytest.mark.parametrize("schema", DEAD_ENDS)
@pytest.mark.parametrize("speculation", ["auto", "drafter", "retrieval"])
def test_a_dead_end_comes_at_the_same_token_whatever_is_drafted(engine, schema, speculation, free_drafts):
    for seed in range(3):
        request = with_schema(schema) | {"seed": seed}
        token_ids, ending = outcome(engine, **request, speculation="off")
        assert "dead end" in ending
        assert outcome(engine, **request, speculation=speculation) == (token_ids, ending)
    with pytest.raises(InvalidRequestError, match="dead end"):
        engine.generate(**request, speculation=speculation)


def test_a_schema_that_overflows_the_stack_costs_one_request(engine):
    good = with_schema(SCHEMA) | {"seed": 0}
    before, error, after = engine.generate_many([good, with_schema(linked_arrays(1600)), good])
    assert isinstance(error, InvalidRequestError)
    assert "nesting too deeply" in str(error)
    assert content(before) == content(after)


def test_a_regex_that_takes_too_much_memory_costs_one_request(engine, monkeypatch):
    monkeypatch.setattr(grammar, "_MEMORY", 40 << 20)  # which it reaches sooner
    error, reply = engine.generate_many([with_regex("((a{1000}){1000}){1000}"), with_regex("a{1000}")])
    assert isinstance(error, InvalidRequestError)
    assert "the schema cannot be used: it took more than 48 MiB of memory" in str(error)
    assert reply.text == "aaaa"


def test_a_slow_regex_is_not_charged_for_other_choices_or_requests(engine, monkeypatch):
    """Each mask takes a small part of the deadline, and a round's masks together take more than all of it."""
    limit_masks(engine, monkeypatch, 0.3)
    regex = "((a{100}){100}){2}"
    crowd, one = engine.generate_many([with_regex(regex, n=63, max_tokens=1), with_regex(regex)])
    assert (one.text, [choice.text for choice in crowd.choices]) == ("aaaa", ["a"] * 63)


def test_a_request_has_one_sandbox_for_all_its_choices_and_shares_it_with_no_other(engine, monkeypatch):
    compiled, call = [], Sandbox.call

    def note(sandbox, method, *arguments, **options):
        compiled.extend([sandbox] * (method is Matchers.compile))
        return call(sandbox, method, *arguments, **options)

    monkeypatch.setattr(Sandbox, "call", note)
    replies = list(engine.generate_many([with_regex("a{100}", n=4, max_tokens=50)] * 2))
    assert [len(reply.choices) for reply in replies] == [4, 4]
    assert len(set(compiled)) == len(compiled) == 2


def test_a_grammar_that_only_its_drafts_overload_is_followed_without_them(engine, monkeypatch, free_drafts):
    request = with_schema(SCHEMA) | {"seed": 0}
    expected = engine.generate(**request, speculation="off")
    overloaded, call = [], Sandbox.call

    def time_out_on_drafts(sandbox, method, *arguments, **options):
        if method is Matchers.constrain and arguments[0].max_nodes:
            overloaded.append(sandbox)
            raise TimeoutError
        return call(sandbox, method, *arguments, **options)

    monkeypatch.setattr(Sandbox, "call", time_out_on_drafts)
    assert content(engine.generate(**request, speculation="drafter")) == content(expected)
    assert len(overloaded) == 1


def test_a_grammar_that_overruns_twice_is_refused(engine, monkeypatch):
    limit_masks(engine, monkeypatch, 0.02)
    assert "it took more than max_schema_seconds (0.02)" in outcome(engine, **with_regex("((a{100}){100}){20}"))[1]


def test_a_slow_compilation_meets_its_deadline(verifier):
    with Engine(verifier, limits={"max_schema_seconds": 0.02}) as engine:
        error = outcome(engine, **with_schema(optional_properties(3000)))[1]
    assert "compiling it took more than max_schema_seconds (0.02)" in error


@pytest.mark.parametrize("fault", ["stalls", "is killed"])
def test_streams_go_on_beside_a_grammar_whose_process(engine, fault, one_round_a_step, monkeypatch):
    request = with_schema({"type": "array", "items": SCHEMA, "minItems": 3}) | {"seed": 0, "max_tokens": 200}
    expected = [content(engine.generate(**fields)) for fields in (request, STREAM)]
    stopped, call = [], Sandbox.call

    def stop_the_first(sandbox, method, *arguments, **options):
        if method is Matchers.constrain and not stopped:
            stopped.append(sandbox._process)
            sandbox._process.suspend()
            options["seconds"] = 1 if fault == "stalls" else 1000
        return call(sandbox, method, *arguments, **options)

    monkeypatch.setattr(Sandbox, "call", stop_the_first)
    stalled = engine._submit(engine._generate(make_request(None, request)))
    eventually(lambda: stopped)
    assert content(join(list(engine.stream(**STREAM)))) == expected[1]
    if fault == "is killed":
        assert not stalled.done()
        stopped[0].kill()
    assert content(stalled.result()) == expected[0]
