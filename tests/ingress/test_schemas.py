"""Schemas that dead-end, crash or stall the grammar engine."""

import psutil
import pytest

from specdec import Engine
from specdec.api.reply import join
from specdec.api.request import make_request
from specdec.bench.hard_requests import linked_arrays, optional_properties
from specdec.errors import InvalidRequestError
from specdec.runtime.grammar import _Grammar
from tests.ingress.test_requests import SCHEMA, with_schema
from tests.replies import content
from tests.schemas import DEAD_ENDS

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


def sandboxes(host):
    """The forks, not their server."""
    ours = [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in ours if child.cmdline()[-1:] == [host] and child.ppid() != psutil.Process().pid]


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


def test_a_schema_is_compiled_once_for_all_choices_and_requests(verifier, monkeypatch):
    compiled, create = [], _Grammar.__init__
    monkeypatch.setattr(_Grammar, "__init__", lambda *arguments: compiled.append(1) or create(*arguments))
    with Engine(verifier) as engine:
        for tenant in "one", "one", "another":
            engine.generate(**with_schema(SCHEMA), n=4, prompt_cache_key=tenant)
    assert len(compiled) == 2


def test_a_slow_compilation_meets_its_deadline(verifier):
    with Engine(verifier, limits={"max_schema_seconds": 0.02}) as engine:
        error = outcome(engine, **with_schema(optional_properties(3000)))[1]
    assert "compiling it took more than max_schema_seconds (0.02)" in error


@pytest.mark.parametrize("fault", ["stalls", "is killed"])
def test_streams_go_on_beside_a_grammar_whose_process(verifier, engine, fault, one_round_a_step):
    request = with_schema({"type": "array", "items": SCHEMA, "minItems": 3}) | {"seed": 0, "max_tokens": 200}
    expected = [content(engine.generate(**fields)) for fields in (request, STREAM)]
    with Engine(verifier, name="tiny", limits={"max_schema_seconds": 5}) as other:
        earlier = sandboxes("Matchers")
        other.generate(**request | {"max_tokens": 1})
        [sandbox] = set(sandboxes("Matchers")) - set(earlier)
        sandbox.suspend()
        stalled = other._submit(other._generate(make_request(None, request)))
        assert content(join(list(other.stream(**STREAM)))) == expected[1]
        assert not stalled.done()
        if fault == "is killed":
            sandbox.kill()
        else:
            with pytest.raises(InvalidRequestError, match=r"max_schema_seconds \(5\)"):
                stalled.result()
            stalled = other._submit(other._generate(make_request(None, request)))
        assert content(stalled.result()) == expected[0]
