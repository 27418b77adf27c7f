"""Says which request settings allow an interrupted generation to be continued from its tokens.

A generation is continued by a new request that has the tokens so far in its prompt. That gives the same
distribution unless a setting depends on the answer so far, as a grammar does. Such a setting is an
*obstacle*. The gateway and the engines both ask here.

The lists below name the settings of vLLM and SGLang that are known to be safe. Any other counts as an
obstacle, because it might depend on the answer so far, or add to the reply.
"""

from collections.abc import Mapping
from typing import Any

# The kinds of obstacle. `SETTING` is any that is not of another kind.
GRAMMAR = "grammar"
PENALTY = "penalty"
REPETITION = "repetition"
SETTING = "setting"

_SAMPLING = (
    *("n", "seed", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "length_penalty"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop", "stop_token_ids"),
    *("logit_bias", "allowed_token_ids", "sampling_params"),
    *("sampling_seed", "max_new_tokens", "min_new_tokens"),
)
_PROMPT = (
    *("model", "lora_path", "prompt", "token_ids", "input_ids", "text", "add_special_tokens"),
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "documents", "reasoning_effort"),
    *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("features", "media_io_kwargs", "mm_processor_kwargs", "reasoning_ended", "reasoning_parser_kwargs"),
    *("token_offsets", "parse_context", "truncation_side", "response_format", "include_reasoning"),
)
_REPLY = (
    *("stream", "stream_options", "stream_interval", "output_kind", "output_mode", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "no_stop_trim"),
    *("logprobs", "top_logprobs", "return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"),
    *("return_prompt_token_ids", "return_sampling_mask", "sampling_logprobs_mode"),
    *("return_routed_experts", "routed_experts_prompt_start", "routed_experts_start_len"),
    *("skip_clone", "output_text_buffer_length", "skip_reading_prefix_cache", "flat_logprobs"),
)
LABELS = (
    *("cache_salt", "request_id", "priority", "user", "session_id"),
    *("rid", "extra_key", "routed_dp_rank", "routing_key", "conversation_id", "custom_labels"),
    *("external_trace_header", "metadata", "prompt_cache_key", "safety_identifier"),
)
"""The fields that name a request, or say where and when to run it. They do not change its answer."""
_IGNORED = ("store", "service_tier", "verbosity", "prompt_cache_retention", "log_metrics", "no_logs")
_KNOWN = {*_SAMPLING, *_PROMPT, *_REPLY, *LABELS, *_IGNORED}

_KINDS = {
    **dict.fromkeys(("structured_outputs", "json_schema", "regex", "ebnf", "structural_tag"), GRAMMAR),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), GRAMMAR),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), PENALTY),
}
_EVEN_IF_ZERO = ("prompt_logprobs", "thinking_token_budget", "max_thinking_tokens")
"""The settings that are on whenever they are given. Any other is off if its value is false or empty."""

STATEFUL = ("background", "session_params", "kv_transfer_params", "ec_transfer_params", "bootstrap_host")
"""The fields that use or leave state on the server, so that a request can be neither resent nor replayed."""


def only_scores(body: Mapping[str, Any]) -> bool:
    """Whether a request is for the log-probs of its prompt, and generates at most one token."""
    params = body.get("sampling_params")
    given = {**body, **params} if isinstance(params, dict) else body
    scores_prompt = (
        given.get("prompt_logprobs") is not None
        or bool(given.get("echo"))
        or given.get("logprob_start_len") not in (None, -1)
    )
    max_tokens = given.get("max_tokens", given.get("max_new_tokens"))
    return scores_prompt and not body.get("stream") and max_tokens in (0, 1)


def obstacles(settings: Mapping[str, Any], *, penalises_prompt: bool) -> dict[str, str]:
    """Returns the obstacles among these settings: for each kind, the name of one setting of that kind.

    `penalises_prompt` says whether the server's repetition penalty counts the prompt, and so the tokens so
    far. vLLM's does, and SGLang's does not. Presence and frequency penalties never do.
    """
    # vLLM's render route may show private fields, which start with "_" and follow from the others.
    found = {
        _KINDS.get(name, SETTING): name
        for name, value in settings.items()
        if name not in _KNOWN and name[:1] != "_" and (value or (value is not None and name in _EVEN_IF_ZERO))
    }
    if (settings.get("response_format") or {}).get("type", "text") != "text":
        found[GRAMMAR] = "response_format"
    if not penalises_prompt and settings.get("repetition_penalty") not in (None, 1):
        found[REPETITION] = "repetition_penalty"
    if settings.get("return_logprob") and settings.get("logprob_start_len") not in (None, -1):
        found[SETTING] = "logprob_start_len"
    # vLLM leaves the token ids out of a chat whose reasoning is hidden.
    if settings.get("include_reasoning") is False:
        found[SETTING] = "include_reasoning"
    return found
