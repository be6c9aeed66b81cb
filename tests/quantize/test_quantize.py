import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from specdec import Engine
from specdec.errors import ConfigError
from specdec.kernels.cpu.backend import CpuKernels
from specdec.quantize.calibration import read_samples
from specdec.quantize.grids import Scheme, by_channel, find_grid
from specdec.quantize.layers import Product
from specdec.quantize.mlwq import Job, quantize
from specdec.quantize.salience import Hessian, order_by_salience, round_in_turn
from specdec.quantize.widths import average_bits, choose_schemes
from specdec.text.tokenizer import ModelTokenizer
from tests.checkpoints.formats.test_bitsandbytes import distance
from tests.checkpoints.formats.writers import save_gguf
from tests.kernels.problems import randn
from tests.models.test_models import TOKEN_IDS, our_logits, their_logits
from tests.replies import content

TEXT = Path(__file__).with_name("calibration.txt")


def quantized(model, folder, bits=4.7, calibration=TEXT):
    outcomes = []
    quantize(Job(model, bits, folder, calibration, 512), outcomes.append)
    return str(folder), outcomes


def load_with_transformers(folder, model_class=AutoModelForCausalLM):
    model, report = model_class.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    model(TOKEN_IDS[None, :1])  # which decompresses it
    return model


@pytest.fixture(scope="module")
def tokenizer(verifier):
    return ModelTokenizer(verifier)


@pytest.mark.parametrize("bits", [4.5, 6])
def test_the_command_keeps_its_budget_and_transformers_loads_the_result(run, verifier, tmp_path, bits):
    status, table = run("quantize", verifier, "--bits", bits, "--output", tmp_path, "--tokens", 512)
    assert status == 0
    assert len(table.splitlines()) == 2 + 2 * 4
    assert ("int8" in table) == (bits == 6)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1

    def count(tensors, size):
        return sum(size(tensor) for name, tensor in tensors.items() if "proj" in name and "shape" not in name)

    stored_bits = count(load_file(tmp_path / "model-00001.safetensors"), lambda tensor: 8 * tensor.nbytes)
    assert bits - 0.6 < stored_bits / count(load_file(Path(verifier, "model.safetensors")), torch.numel) <= bits
    expected = load_with_transformers(tmp_path)(TOKEN_IDS[None]).logits[0]
    assert distance(our_logits(str(tmp_path), CpuKernels(1)), expected) < 0.03
    assert distance(expected, their_logits(verifier)) < 0.5


# A random recurrent model magnifies rounding: by 0.08 to 0.12, depending on the calibration's text.
@pytest.mark.parametrize(("name", "tolerance"), [("phi3", 0.08), ("gemma3", 0.08), ("qwen3_5", 0.2)])
def test_other_families_come_close_with_8_bits(text_model, tmp_path, name, tolerance):
    folder, outcomes = quantized(text_model(name), tmp_path, bits=9)
    assert {outcome.scheme.bits for outcome in outcomes} == {8}
    assert 0 < distance(our_logits(folder, CpuKernels(1)), their_logits(text_model(name))) < tolerance


def test_a_video_model_keeps_its_tower(video_model, tmp_path):
    original = video_model("llava_onevision")
    folder, _ = quantized(original, tmp_path)
    ours, theirs = (
        load_with_transformers(folder, AutoModelForImageTextToText),
        AutoModelForImageTextToText.from_pretrained(original),
    )
    for name, weight in theirs.named_parameters():
        is_quantized = "language_model.layers" in name and name.endswith("proj.weight")
        assert torch.equal(ours.get_parameter(name), weight) != is_quantized
        assert distance(ours.get_parameter(name), weight) < 0.3 or not is_quantized


def test_from_gguf_to_a_verifier_that_keeps_the_promise(verifier, tmp_path):
    folder, _ = quantized(save_gguf(verifier, tmp_path / "tiny.gguf", lambda _: "F16")[0], tmp_path / "out", 5.5)
    request = {"prompt": "Once", "max_tokens": 30, "ignore_eos": True, "seed": 0, "logprobs": True}
    with Engine(folder, verifier) as engine:
        drafted, plain = (engine.generate(**request, speculation=mode) for mode in ("drafter", "off"))
    assert content(drafted) == content(plain)
    assert drafted.specdec.accepted_tokens > 5
    with pytest.raises(ConfigError, match="quantised as compressed-tensors int4 and int8 already"):
        quantized(folder, tmp_path / "again")


def test_a_hessian_of_several_bands_is_the_whole_product():
    rows = randn(0, 64, 1120).bfloat16().float()
    hessian = Hessian(1120, CpuKernels(1))
    for half in rows.split(32):
        hessian.add(half)
    torch.testing.assert_close(hessian.total(), rows.T @ rows, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("scheme", [Scheme(4, 32, False), Scheme(4, 64, True), Scheme(4, None, True)])
def test_salience_and_clipping_each_lower_the_error_on_unseen_inputs(scheme):
    weight = randn(0, 96, 192) * randn(1, 96, 192).exp().sqrt()
    seen, unseen = (randn(2, 2, 2000, 192) @ (randn(3, 192, 192) / torch.arange(1, 193)[:, None])) * randn(4, 192).exp()
    hessian = Hessian(192, CpuKernels(1))
    for rows in seen.split(500):
        hessian.add(rows)
    ordering = order_by_salience(weight, hessian.total())

    def error(importance, *, in_turn):
        grid = find_grid(weight, scheme, torch.bfloat16, importance)
        codes = round_in_turn(weight, grid, ordering) if in_turn else by_channel(grid, 192).codes(weight)
        return (unseen @ (by_channel(grid, 192).values(codes) - weight).T).norm()

    assert error(ordering.importance, in_turn=True) < error(None, in_turn=True) < 0.7 * error(None, in_turn=False)


def test_bits_go_where_they_save_the_most():
    narrow, wide = Scheme(4, 32, False), Scheme(8, 32, False)
    touchy, dull, large = (Product(((name, rows, 64),)) for name, rows in [("a", 10), ("b", 10), ("c", 60)])
    losses = {dull: {narrow: 1, wide: 0}, touchy: {narrow: 3, wide: 0}, large: {narrow: 9, wide: 0}}
    chosen = choose_schemes(losses, 5.2)
    assert chosen == {touchy: wide, dull: narrow, large: narrow}
    assert average_bits(chosen) == 5


def test_what_cannot_be_done_is_named_and_leaves_nothing(run, verifier, text_model, tmp_path):
    def message(model, *options):
        return run("quantize", model, "--output", tmp_path / "out", "--calibration", TEXT, *options)[0]

    assert "leaves no room" in message(verifier, "--bits", 4)
    assert "needs at least 4.30 bits" in message(verifier, "--bits", 4.1)
    assert "has shared keys" in message(text_model("gemma4, small"))
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "out").write_text("mine")
    assert "is not an empty folder" in message(verifier)


def test_calibration_files_as_people_save_them(tokenizer, tmp_path):
    def samples(name, data):
        (tmp_path / name).write_bytes(data)
        return read_samples(tmp_path / name, tokenizer, 64, 32).tolist()

    text = "Café au lait.\nA second line.\n" * 9
    clean = samples("a.txt", text.encode())
    assert samples("b.txt", text.replace("\n", "\r\n").encode("utf-8-sig")) == clean
    assert torch.tensor(clean).shape == (2, 32)
    lines = [{"text": text}, {"turns": [text]}, {"messages": [{"role": "user", "content": text}]}]
    assert len(samples("c.jsonl", "\r\n\r\n".join(map(json.dumps, lines)).encode("utf-8-sig"))) == 2
    for name, data, cause in [
        ("d.txt", text.encode("utf-16"), "not UTF-8"),
        ("e.txt", text.encode("cp1252"), "not UTF-8"),
        ("f.txt", b"", "too few"),
        ("g.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: expected"),
        ("h.jsonl", b'{"text": ', "line 1: not valid JSON"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            samples(name, data)
