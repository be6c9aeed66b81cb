"""A program written against commit ecfdfe7, with that commit's config and proto. It is never edited to pass."""

import asyncio
from pathlib import Path

import grpc
import httpx
import pytest
import yaml
from google.protobuf import descriptor_pb2, message_factory
from grpc_tools import protoc

from specdec import AsyncClient, Client, Engine, Reply, SpecdecError, errors
from specdec.api import inference_pb2, inference_pb2_grpc
from tests.servers import serve_run

HERE = Path(__file__).parent
KEY = "a key"
FIELDS = {"max_tokens": 20, "min_tokens": 2, "stop": ["zz"], "stop_token_ids": [9], "ignore_eos": True, "seed": 4}
FIELDS |= {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "logit_bias": {8: 1.5}, "n": 1}
FIELDS |= {"presence_penalty": 0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1}
FIELDS |= {"logprobs": True, "top_logprobs": 2, "token_origins": True, "prompt_cache_key": "tenant"}
FIELDS |= {"speculation": "drafter", "draft_tokens": 2, "draft_shape": "chain", "verification": "exact"}
FIELDS |= {"alignment_sampling": False, "video": {"fps": 1, "max_frames": 4, "keep_ratio": 0.5, "guided": False}}
METRICS = """requests_total first_token_seconds inter_token_seconds prompt_tokens_total cached_tokens_total
    moved_sequences_total waiting_sequences running_sequences cache_use_ratio verifiers drafters generated_tokens_total
    drafter_pass_seconds batch_sequences batch_rows drafted_tokens_total accepted_tokens_total auto_rounds_total"""
ERRORS = "Config InvalidRequest Authentication UnknownModel RequestTooLarge QueueFull Unavailable"


@pytest.fixture(scope="module")
def server(tmp_path_factory, verifier, drafter):
    text = (HERE / "serve_config.yaml").read_text().replace("VERIFIER", verifier).replace("DRAFTER", drafter)
    args = yaml.safe_load(text)["applications"][0]["args"]
    with serve_run(tmp_path_factory.mktemp("released"), args, KEY, base=HERE / "serve_config.yaml") as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    with Engine.from_config(server.config, model="tiny") as engine:
        return engine.generate("Hi", **FIELDS)


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    descriptors = tmp_path_factory.mktemp("proto") / "descriptors"
    assert protoc.main(["protoc", f"-I{HERE}", f"--descriptor_set_out={descriptors}", "inference.proto"]) == 0
    return descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes()).file[0]


def test_its_engine_calls(verifier, drafter):
    with Engine(verifier=verifier, drafter={"model": drafter}, limits={"max_choices": 2}, name="tiny") as engine:
        reply = engine.generate(messages=[{"role": "user", "content": "Hi"}], **FIELDS)
        assert "".join(chunk.text for chunk in engine.stream("Hi", **FIELDS)) == reply.text
        echoed, refusal = engine.generate_many(
            [{"prompt": "Hi", "echo": True, **FIELDS, "n": 2}, {"prompt": "", "n": 3}]
        )
        assert (engine.config.name, "specdec_generated_tokens_total" in engine.metrics()) == ("tiny", True)

    assert isinstance(reply, Reply)
    assert (reply.model, reply.system_fingerprint[:3], reply.finish_reason) == ("tiny", "fp_", "length")
    assert reply.usage.total_tokens - reply.usage.prompt_tokens == reply.usage.completion_tokens == 20
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    assert all(len(entry.top_logprobs) == 2 and entry.logprob < 0 for entry in reply.logprobs)
    assert reply.logprobs[0].token == reply.text[: len(reply.logprobs[0].token)]
    assert "".join(origin.text for origin in reply.token_origins) == reply.text
    assert {origin.source for origin in reply.token_origins} == {"verifier", "drafter"}
    statistics = reply.specdec
    assert (statistics.seed, statistics.cached_tokens, statistics.video) == (4, 0, None)
    assert 0 < statistics.accepted_tokens <= statistics.drafted_tokens <= 2 * statistics.verifier_passes
    assert ([choice.index for choice in echoed.choices], echoed.prompt_logprobs[0].logprob) == ([0, 1], None)
    assert isinstance(refusal, errors.InvalidRequestError)
    assert all(issubclass(getattr(errors, f"{name}Error"), SpecdecError) for name in ERRORS.split())


def test_its_clients(server, expected):
    async def ask():
        async with AsyncClient(server.address, api_key=KEY, timeout=60) as client:
            texts = [chunk.text async for chunk in client.stream("Hi", **FIELDS)]
            return await client.list_models(), await client.generate("Hi", **FIELDS), "".join(texts)

    models, reply, streamed = asyncio.run(ask())
    assert (models, reply.logprobs, streamed) == (["tiny"], expected.logprobs, expected.text)
    with Client(address=server.address, api_key=KEY, timeout=60) as client:
        assert (client.list_models(), client.generate("Hi", **FIELDS).logprobs) == (models, expected.logprobs)
        assert "".join(chunk.text for chunk in client.stream("Hi", **FIELDS)) == expected.text
        with pytest.raises(errors.InvalidRequestError, match="limit of 3"):  # by the router's user_config
            client.generate("Hi", n=4)


def test_its_grpc_messages(server, expected, proto):
    messages = message_factory.GetMessages([proto])
    request = messages["specdec.v1.GenerateRequest"](messages=[{"role": "user", "parts": [{"text": "Hi"}]}], **FIELDS)
    codec = (type(request).SerializeToString, messages["specdec.v1.GenerateReply"].FromString)
    metadata = [("authorization", f"Bearer {KEY}")]
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/specdec.v1.Inference/Generate", *codec)(request, metadata=metadata)
        chunks = list(channel.unary_stream("/specdec.v1.Inference/GenerateStream", *codec)(request, metadata=metadata))
        stub = inference_pb2_grpc.InferenceStub(channel)
        [model] = stub.ListModels(inference_pb2.ListModelsRequest(), metadata=metadata).models
    assert reply.text == "".join(chunk.text for chunk in chunks) == expected.text
    assert [entry.logprob for entry in reply.logprobs] == [entry.logprob for entry in expected.logprobs]
    assert (chunks[-1].usage, chunks[-1].finish_reason) == (reply.usage, "length")
    assert (model.id, model.context_length) == ("tiny", 200)


def test_every_proto_field_keeps_its_name_number_and_type(proto):
    def fields(file):
        return {
            (message.name, field.name, field.number, field.label, field.type, field.type_name, field.proto3_optional)
            for message in file.message_type
            for field in message.field
        }

    assert fields(proto) <= fields(
        descriptor_pb2.FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    )


def test_its_routes_and_metrics(server, expected):
    with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {KEY}"}, timeout=60) as http:
        chat = http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], **FIELDS})
        assert chat.json()["choices"][0]["message"]["content"] == expected.text
        completion = http.post("/v1/completions", json={"prompt": "Hi", "ignore_eos": True, "speculation": "auto"})
        assert completion.json()["usage"]["completion_tokens"] == 16
        assert http.get("/v1/models").json()["data"] == [http.get("/v1/models/tiny").json()]
        assert http.get("/health").json() == {"status": "ok"}
        metrics = http.get("/metrics").text
    assert [name for name in METRICS.split() if f"# TYPE specdec_{name} " not in metrics] == []


def test_its_benchmark_results(run, tmp_path):
    assert run("bench", "--include", HERE / "results.jsonl", "--plot", tmp_path / "speed.svg") == (0, "")
    picture = (tmp_path / "speed.svg").read_text()
    assert ">off<" in picture
    assert ">auto<" in picture
