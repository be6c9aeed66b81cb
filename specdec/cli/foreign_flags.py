"""Answers a flag of `vllm serve` or `llama-server` with what does its job here."""

from typing import Any

from typer.core import TyperCommand

from specdec.errors import ConfigError

# Their flags, and our advice.
_ADVICE = {
    "--max-model-len --ctx-size -c": "use --context-length",
    "--gpu-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override": "use --cache-tokens",
    "--max-num-seqs --parallel -np": "use --max-sequences",
    "--max-num-batched-tokens --batch-size --ubatch-size -b -ub": "use --set max_rows=N",
    "--tensor-parallel-size -tp --tensor-split -ts --split-mode -sm": "use --tensor-parallel",
    "--data-parallel-size -dp": "use --set verifier.replicas=N",
    "--n-gpu-layers --gpu-layers -ngl -dev": "use --device cuda or --device cpu",
    "--threads-batch -t -tb": "use --threads",
    "--dtype --quantization -q": "use --precision, which a quantised checkpoint does not need",
    "--kv-cache-dtype --cache-type-k --cache-type-v -ctk -ctv": "use --set verifier.cache_precision=int8",
    "--served-model-name --alias -a": "use --name",
    "--model -m --hf-repo -hf -hfr": "give the model without a flag: a hub id, REPO:QUANT, a folder or a GGUF file",
    "--revision": "use --set verifier.revision=REVISION",
    "--speculative-config --speculative-model --model-draft -md --hf-repo-draft -hfd": "use --drafter",
    "--num-speculative-tokens --draft --draft-max --draft-n": "use --set draft_tokens=N, or leave the choice to it",
    "--enable-lora --lora-modules --lora": "use --set adapters.NAME=FOLDER, or --adapter to merge one",
    "--chat-template-file": "use --chat-template",
    "--chat-template-kwargs --default-chat-template-kwargs": "use --set chat_template_kwargs.NAME=VALUE",
    "--no-enable-prefix-caching": "use --set prefix_cache=false",
    "--allowed-origins": "use --allow-origin",
    "--allowed-media-domains": "use --media-host",
    "--api-key --api-key-file": "set the variable SPECDEC_API_KEY",
    "--hf-token -hft": "set the variable HF_TOKEN",
    "--enable-auto-tool-choice --tool-call-parser --reasoning-parser --reasoning-format --jinja": (
        "leave it out, since the model's chat template decides how tools and reasoning are read"
    ),
    "--enable-prefix-caching --enable-chunked-prefill --cont-batching -cb --flash-attn -fa --metrics": (
        "leave it out, since that is on already"
    ),
    "--trust-remote-code": "leave it out, since a checkpoint's code is never run",
}


class AdvisingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {flag for parameter in self.params for flag in parameter.opts}
        for argument in args[: args.index("--")] if "--" in args else args:
            flag = argument.partition("=")[0].replace("_", "-")
            for flags, advice in _ADVICE.items():
                if flag in flags.split() and flag not in own:
                    raise ConfigError(f"{flag} is another server's option: {advice}")
        return super().parse_args(ctx, args)
