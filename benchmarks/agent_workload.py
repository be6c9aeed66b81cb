"""Made-up conversations of a shop's support agent. Their turns are scripted, so every server gets the same requests."""

import json
import random
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

SYSTEM = (
    "You are the support agent of an online shop. Use the tools, one at a time. Look an order up before you change "
    "anything. When you have acted, write a short note on the order, then tell the customer what you did."
)
_NAMES = ["Amara", "Bjorn", "Chen", "Dalia", "Emeka", "Farah", "Goran", "Hana", "Ivo", "Jun", "Keira", "Luis"]
_ITEMS = ["desk lamp", "rain jacket", "coffee grinder", "chess set", "backpack", "kettle", "yoga mat", "bike pump"]
_STREETS = ["Mill Lane", "Harbour Road", "Linden Avenue", "Station Street", "Orchard Way", "Bridge Close"]
_CITIES = ["Leeds", "Ghent", "Porto", "Graz", "Turku", "Cork", "Lyon"]
_FAULTS = ["arrived broken", "is the wrong colour", "stopped working after a week", "has a part missing"]


def _tool(name: str, description: str, **types: str) -> Json:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("get_order", "Look an order up.", order_id="string"),
    _tool("refund_order", "Pay an order back.", order_id="string", amount="number", reason="string"),
    _tool("change_address", "Ship an order elsewhere.", order_id="string", street="string", city="string"),
    _tool("cancel_order", "Cancel an order that has not shipped.", order_id="string", reason="string"),
    _tool("add_note", "Write a note on an order.", order_id="string", text="string"),
]


def requests(num_conversations: int, seed: int, *, calls_as_text: bool) -> Iterator[list[Json]]:
    """The messages of four requests for each conversation: three that want a call, and one that wants an answer."""
    generator = random.Random(seed)
    for number in range(num_conversations):
        question, steps = _conversation(generator, number)
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        yield list(messages)
        for place, (name, arguments, result) in enumerate(steps):
            call_id = f"call{number:03}{place:02}"
            messages.append(_turn(call_id, name, arguments, calls_as_text))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)})
            yield list(messages)


def _turn(call_id: str, name: str, arguments: Json, as_text: bool) -> Json:
    if as_text:
        call = json.dumps({"name": name, "arguments": arguments})
        return {"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"}
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }


def _conversation(generator: random.Random, number: int) -> tuple[str, list[tuple[str, Json, Json]]]:
    name, item, city, fault = (generator.choice(options) for options in (_NAMES, _ITEMS, _CITIES, _FAULTS))
    street = f"{generator.randrange(1, 99)} {generator.choice(_STREETS)}"
    key = {"order_id": f"A{generator.randrange(10_000, 99_999)}"}
    price = generator.randrange(900, 15_000) / 100
    cases: list[tuple[str, str, str, Json]] = [
        (
            f"The {item} {fault}, and I want my money back.",
            "delivered",
            "refund_order",
            {"amount": price, "reason": fault},
        ),
        (
            f"I have moved to {street} in {city}. Send it there.",
            "packing",
            "change_address",
            {"street": street, "city": city},
        ),
        (f"I no longer need the {item}. Can you stop it?", "packing", "cancel_order", {"reason": "no longer needed"}),
    ]
    request, status, action, arguments = cases[number % len(cases)]
    note = f"{name} wrote about the {item}; did {action.replace('_', ' ')}."
    steps: list[tuple[str, Json, Json]] = [
        ("get_order", key, key | {"customer": name, "item": item, "price": price, "status": status}),
        (action, key | arguments, {"ok": True, "reference": f"R{generator.randrange(1000, 9999)}"}),
        ("add_note", key | {"text": note}, {"ok": True}),
    ]
    return f"Hello, this is {name}, about order {key['order_id']}. {request}", steps
