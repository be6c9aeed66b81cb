from functools import cache
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from specdec.ingress.chats import ChatWriter
from specdec.ingress.dialects.registry import find_dialect
from specdec.text.tokenizer import ModelTokenizer
from tests.templates import save_with_template


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @cache
    def model_of(family):
        folder = save_with_template(tmp_path_factory.mktemp("template"), family, num_hidden_layers=1)
        tokenizer = ModelTokenizer(folder)
        dialect = find_dialect(tokenizer)
        writer = ChatWriter(tokenizer, dialect, {}, in_parts=False)
        theirs = AutoTokenizer.from_pretrained(folder)
        return SimpleNamespace(family=family, tokenizer=tokenizer, dialect=dialect, writer=writer, theirs=theirs)

    return model_of
