"""Every name that we take from vLLM is in its newest wheel. That wheel needs a GPU, so it is only read."""

import ast
import functools
import importlib.util
import re
import zipfile
from pathlib import Path

import pytest

from rl_checkpoint.gateway.routes.whole import GENERATION_PATHS
from rl_checkpoint.wire import admin

ROOT = Path(__file__).parents[3]
SAMPLING = (
    "temperature top_k top_p min_p seed max_tokens min_tokens logprobs logit_bias ignore_eos stop_token_ids "
    "repetition_penalty presence_penalty frequency_penalty structured_outputs routed_experts_prompt_start"
)
STEPPED = "vllm_config tokenizer reset_prefix_cache(reset_running_requests,reset_connector)"
PROCESSORS = "vllm.v1.worker.gpu.sample.logits_processor"
COMPLETIONS = "vllm.entrypoints.openai.completion.protocol"
TOKENS = "vllm.entrypoints.scale_out.token_in_token_out.protocol"
MEMBERS = {
    "vllm:SamplingParams": f"{SAMPLING} extra_args detokenize output_kind",
    "vllm:LLM": "llm_engine",
    "vllm.v1.engine.async_llm:AsyncLLM": f"{STEPPED} generate(lora_request,priority,data_parallel_rank)",
    "vllm.v1.engine.llm_engine:LLMEngine": (
        f"{STEPPED} add_request(lora_request,priority) abort_request step has_unfinished_requests"
    ),
    "vllm.config:VllmConfig": "model_config speculative_config aux_output_config",
    "vllm.config:AuxOutputConfig": "enable_return_routed_experts",
    "vllm.config:ModelConfig": (
        "logprobs_mode logits_processors return_sampling_mask max_model_len hf_config get_vocab_size "
        "try_get_generation_config"
    ),
    "vllm.lora.request:LoRARequest": "lora_name",
    "vllm.sampling_params:RequestOutputKind": "DELTA",
    "vllm.outputs:RequestOutput": "request_id outputs finished",
    "vllm.outputs:CompletionOutput": "token_ids logprobs finish_reason routed_experts sampling_mask",
    "vllm.outputs:SamplingMask": "token_ids",
    f"{PROCESSORS}:LogitsProcessor": "validate_params add_request(req_idx,sampling_params) apply(logits,ctx)",
    f"{PROCESSORS}:LogitsContext": "idx_mapping idx_mapping_np seq_lens_upper_bound_np",
    f"{PROCESSORS}:LogitsProcRequestState": "all_token_ids prompt_len",
    f"{COMPLETIONS}:CompletionRequest": (
        f"{SAMPLING} vllm_xargs return_token_ids return_tokens_as_token_ids priority cache_salt "
        "stream_options prompt_logprobs"
    ),
    f"{COMPLETIONS}:CompletionResponseChoice": "routed_experts prompt_logprobs",
    f"{COMPLETIONS}:CompletionResponseStreamChoice": "token_ids logprobs finish_reason",
    f"{COMPLETIONS}:StreamOptions": "include_usage continuous_usage_stats",
    f"{TOKENS}:GenerateRequest": (
        "token_ids sampling_params model priority cache_salt stream_options features reasoning_ended"
    ),
    f"{TOKENS}:GenerateTokensStreamChoice": "token_ids logprobs finish_reason sampling_mask",
    f"{TOKENS}:DerenderChatRequest": "generate_response prompt_token_ids chat_request",
    f"{TOKENS}:DerenderChatStreamRequest": "generate_chunk stream_state prompt_token_ids chat_request",
    f"{TOKENS}:MultiModalFeatures": "mm_placeholders",
    f"{TOKENS}:GenerateLogProbsContent": "token_id logprob top_logprobs",
}
ON_THE_WIRE = [
    '"/inference/v1/generate"',
    '"/reset_prefix_cache"',
    "reset_external",
    *(f'"/v1/chat/completions/{step}"' for step in ("render", "derender")),
    *(f'"{route}"' for route in (*admin.VLLM_ROUTES, "/weight_info", "/is_paused")),
    "min_tokens must be less than or equal to ",
    '"/v1/completions/render"',
    "root=base_model.model_path",
    '"X-data-parallel-rank"',
]
# The newest releases have no V1 runner, and `KeyedSampler` does without this class there.
OPTIONAL = {"vllm.v1.sample.logits_processor:AdapterLogitsProcessor"}


@functools.cache
def sources():
    """The wheel's Python files by path."""
    wheels = list((ROOT / ".venv/newest").glob("vllm-*.whl"))
    assert len(wheels) == 1, "`make test-newest` downloads the wheel"
    with zipfile.ZipFile(wheels[0]) as wheel:
        return {path: wheel.read(path).decode() for path in wheel.namelist() if path.endswith(".py")}


def definition(module, name):
    """The class or function that `module` has under `name`, and the module that defines it."""
    stem = module.replace(".", "/")
    path = next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in sources()), None)
    for node in ast.walk(ast.parse(sources().get(path, ""))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return node, module
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            package = path.rpartition("/")[0].replace("/", ".")
            return definition(importlib.util.resolve_name("." * node.level + node.module, package), name)
    return None, module


def members(module, name):
    """Maps each field, attribute and method of a class, inherited ones too, to its parameters."""
    node, module = definition(module, name)
    if node is None:
        return {}
    found = {}
    for base in node.bases:
        found |= members(module, ast.unparse(base))
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and ast.unparse(part.value) == "self":
            found.setdefault(part.attr, [])
    for part in node.body:
        if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef):
            found[part.name] = [one.arg for one in (*part.args.args, *part.args.kwonlyargs)]
        elif isinstance(part, ast.AnnAssign | ast.Assign):
            found[ast.unparse(getattr(part, "target", None) or part.targets[0])] = []
    return found


def test_what_we_import_is_there():
    imported = {
        f"{node.module}:{alias.name}"
        for path in (ROOT / "rl_checkpoint").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
        for alias in node.names
    }
    assert imported > OPTIONAL
    assert [name for name in imported - OPTIONAL if definition(*name.split(":"))[0] is None] == []


@pytest.mark.parametrize("owner", MEMBERS)
def test_the_members_and_parameters_that_we_use_are_there(owner):
    found = members(*owner.split(":"))
    for member in MEMBERS[owner].split():
        name, _, parameters = member.rstrip(")").partition("(")
        assert name in found
        assert set(parameters.split(",")) - {""} <= set(found[name])


@pytest.mark.parametrize("text", ON_THE_WIRE)
def test_the_routes_and_headers_that_we_use_are_there(text):
    assert any(text in source for path, source in sources().items() if path.startswith("vllm/entrypoints/"))


def test_each_post_that_vllm_takes_is_known_to_the_gateway():
    """Those that are not are refused where there are several servers, which is right for these."""
    of_one_server = {"/scale_elastic_ep", "/is_scaling_elastic_ep", "/v1/fault_tolerance/apply"}
    served = "".join(source for path, source in sources().items() if path.startswith("vllm/entrypoints/"))
    routes = set(re.findall(r'@router\.post\(\s*"(/[^"]*)"', served)) - admin.ROUTES.keys()
    patterns = (GENERATION_PATHS, admin.TEXT_ROUTES, admin.MODEL_ROUTES)
    assert {
        route for route in routes if not any(known.fullmatch(route) for known in patterns)
    } == of_one_server


def test_vllm_shows_its_work_and_its_pauses_as_we_read_them():
    for name in ("generation_tokens", "kv_cache_usage_perc"):
        assert f'name="vllm:{name}"' in sources()["vllm/v1/metrics/loggers.py"]
    message = re.search(r'code="engine_paused",\s*message="(.*)"', sources()["vllm/v1/engine/core.py"])[1]
    assert admin.says_paused({"error": {"message": message}})


def test_a_name_that_vllm_lacks_is_noticed():
    assert definition("vllm", "NoSuchClass")[0] is None
    assert "no_such_field" not in members("vllm", "SamplingParams")
