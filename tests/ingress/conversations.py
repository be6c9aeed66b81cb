"""Writes prompts and reads replies as ingress does, for a model of the `model_of` fixture."""

import json

from specdec.api.request import Request
from specdec.ingress.detokenizer import Detokenizer
from specdec.ingress.dialects.reader import Delta
from specdec.text.template_date import utc_today
from tests.templates import WEATHER, tool

STRING = {"type": "string", "description": "Any text."}
NOTE = tool(
    "note",
    {
        "body": STRING,
        "code": STRING,
        "count": {"type": "integer"},
        "done": {"type": "boolean"},
        "place": {"type": "object", "properties": {"x": {"type": "number"}}},
        "tags": {"type": "array", "items": STRING},
    },
    ["body"],
)
ARGUMENTS = {"body": 'é 😊 "a", b: {c}\n\\ None', "code": "12", "count": -3, "done": True, "place": {"x": 1.5}}
ARGUMENTS["tags"] = ["p", "q]"]
TOOLS = [NOTE, WEATHER]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Take a note."}]


def prompt(model, messages=QUESTION, **fields):
    request = Request.parse({"messages": messages, "tools": TOOLS} | fields)
    token_ids = model.tokenizer.encode_escaped(model.writer.write(request, utc_today()))
    return request, token_ids, model.writer.expect(request, token_ids)


def spelled(model, token_ids):
    return model.tokenizer.backend.decode(token_ids, skip_special_tokens=False)


def turn(*calls, as_text=False, **fields):
    functions = [{"name": name, "arguments": json.dumps(given) if as_text else given} for name, given in calls]
    entries = [{"id": f"abcdefgh{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": entries, **fields}


def read(model, expected, token_ids, is_cut_off=False):
    """A token at a time, and every token is one byte or one tag."""
    reader = model.dialect.reader(expected)
    detokenizer = Detokenizer(model.tokenizer)
    parts = [reader.add(model.dialect.markers.mark(token_id, detokenizer.add(token_id))) for token_id in token_ids]
    parts.append(reader.finish(detokenizer.flush(), is_cut_off=is_cut_off))
    texts = ["".join(part.reasoning for part in parts), "".join(part.content for part in parts)]
    return Delta(*texts, [call for part in parts for call in part.calls])
