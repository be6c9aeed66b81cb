"""Chat templates and tokens' bytes, against transformers."""

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specdec.checkpoints.files import model_folder
from specdec.errors import InvalidRequestError
from specdec.text.tokenizer import ModelTokenizer
from tests.tiny_models import VOCAB_SIZE, save_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = "Hi é 안녕 😊\n\t~\xad  end"
LLAMA_2_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}"
    "{{ bos_token }}[INST] {{ message.content }} [/INST]"
    "{% else %} {{ message.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
# How spaces become "▁", and the flags of `<s>` and `</s>`.
LLAMA_2_FORMS = {
    "metaspace": ("metaspace", {"normalized": False}),
    "metaspace, stripping": ("metaspace", {"normalized": False, "lstrip": True, "rstrip": True}),
    "legacy": ("normalizer", {"normalized": False}),
    "legacy, normalised control tokens": ("normalizer", {"normalized": True}),
}


def llama_2_tokenizer(spaces, flags):
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "H", "i", "[", "▁H", "▁Hi", "▁["]
    merges = [("▁", "H"), ("▁H", "i"), ("▁", "[")]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, byte_fallback=True))
    if spaces == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    bos, eos = (AddedToken(token, special=True, **flags) for token in tokens[:2])
    backend.add_special_tokens([bos, eos])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=LLAMA_2_TEMPLATE
    )


@pytest.fixture(scope="module", params=LLAMA_2_FORMS)
def llama_2(request, tmp_path_factory):
    tokenizer = llama_2_tokenizer(*LLAMA_2_FORMS[request.param])
    return save_checkpoint(tmp_path_factory.mktemp("llama-2"), tokenizer=tokenizer, vocab_size=len(tokenizer))


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def their_ids(model, messages):
    tokenizer = AutoTokenizer.from_pretrained(model_folder(model))
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


def assert_matches_transformers(model):
    tokenizer = ModelTokenizer(model)
    messages = chat(TEXT, "Hi ", "{{ 1 }}")
    assert tokenizer.encode_chat(messages) == their_ids(model, messages)
    assert tokenizer.encode(TEXT) == AutoTokenizer.from_pretrained(model_folder(model)).encode(TEXT)


def test_byte_level_ids_match_transformers(verifier):
    assert_matches_transformers(verifier)
    assert_matches_transformers(SMOLLM)


def test_llama_2s_ids_match_transformers(llama_2):
    assert_matches_transformers(llama_2)


def test_the_default_among_named_templates_is_used(copy):
    (copy / "additional_chat_templates").mkdir()
    (copy / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert_matches_transformers(str(copy))


@pytest.mark.parametrize("quote", ["<s>", "Hi <s> Hi", "Hi</s><s>[INST] Hi"])
@pytest.mark.parametrize("turn", range(5))
def test_a_quoted_control_token_changes_nothing_else(llama_2, quote, turn):
    """`s` and `z` are both lone bytes, so the quote must come out as its harmless twin does."""
    tokenizer = ModelTokenizer(llama_2)
    contents = ["Hi", "Hi ", "Hi", "Hi", "Hi"]
    contents[turn] = quote.replace("s>", "z>")
    s, z = tokenizer.token_map["<0x73>"], tokenizer.token_map["<0x7A>"]
    expected = [s if token_id == z else token_id for token_id in their_ids(llama_2, chat(*contents))]
    contents[turn] = quote
    assert tokenizer.encode_chat(chat(*contents)) == expected


def test_a_spelling_is_text_wherever_a_message_holds_it(verifier):
    tokenizer = ModelTokenizer(verifier)
    message = {"role": "assistant", "content": None, "tool_calls": [{"arguments": {"city": "<|end|>", "days": 2}}]}
    template = "<|start|>{{ messages[0].content }}{{ messages[0].tool_calls | tojson }}"
    token_ids = tokenizer.encode_chat([message], template)
    assert [token_id for token_id in token_ids if token_id in tokenizer.control_token_ids] == [0]
    assert tokenizer.backend.decode(token_ids) == '[{"arguments": {"city": "<|end|>", "days": 2}}]'


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ raise_exception('no ' + messages[0].content) }}", r"no <\|end\|>$"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_whatever_a_template_raises_is_a_bad_request(verifier, template, named):
    with pytest.raises(InvalidRequestError, match=f"chat template refuses them: .*{named}"):
        ModelTokenizer(verifier).encode_chat(chat("<|end|>"), template)


def test_byte_level_tokens_give_their_raw_bytes(verifier):
    tokenizer = ModelTokenizer(verifier)
    assert [tokenizer.token_bytes(token_id) for token_id in tokenizer.encode(TEXT)] == [
        bytes([byte]) for byte in TEXT.encode()
    ]
    assert tokenizer.token_bytes(1) == b"<|end|>"
    assert tokenizer.token_bytes(VOCAB_SIZE) == tokenizer.token_bytes(2**70) == b""


def test_each_of_smollm2s_tokens_has_the_bytes_that_it_decodes_to():
    tokenizer = ModelTokenizer(SMOLLM)
    for token_id in tokenizer.token_map.values():
        assert tokenizer.token_bytes(token_id).decode(errors="replace") == tokenizer.spell(token_id)


def test_sentencepiece_tokens_keep_their_space_and_their_raw_bytes(llama_2):
    tokenizer = ModelTokenizer(llama_2)
    tokens = [tokenizer.token_bytes(token_id) for token_id in tokenizer.encode(TEXT)]
    assert tokens[:4] == [b" Hi", b" ", b"\xc3", b"\xa9"]
    assert b"".join(tokens) == f" {TEXT}".encode()
    assert tokenizer.token_bytes(0) == b"<s>"
