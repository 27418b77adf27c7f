"""The settings under which a request cannot go on from its tokens, by the servers' names for them."""

from collections.abc import Iterator, Mapping
from typing import Any

MEDIA, GRAMMAR, PENALTY, REPETITION, SETTING = "media", "grammar", "penalty", "repetition", "setting"

_OBSTACLES = {
    MEDIA: (
        *("prompt_embeds", "features", "content_parts"),
        *("image_data", "video_data", "audio_data", "input_embeds"),
    ),
    GRAMMAR: (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("json_schema", "regex", "ebnf", "structural_tag"),
    ),
    PENALTY: ("presence_penalty", "frequency_penalty"),
    SETTING: (
        *("echo", "suffix", "use_beam_search", "best_of", "truncate_prompt_tokens", "bad_words"),
        *("prompt_logprob_token_ids", "repetition_detection", "return_prompt_text"),
        *("kv_transfer_params", "ec_transfer_params"),
        *("stop_regex", "beam_width", "token_ids_logprob", "return_hidden_states", "return_entropy"),
        *("background", "session_params", "custom_logit_processor", "bootstrap_host"),
        *("max_thinking_tokens", "require_reasoning", "return_indexer_topk", "return_bytes"),
        *("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"),
        "return_flat_raw_sampling_mask",
    ),
}
_EVEN_IF_ZERO = ("prompt_logprobs", "thinking_token_budget")
_KINDS = {name: kind for kind, names in _OBSTACLES.items() for name in names}


def obstacles(settings: Mapping[str, Any], *, penalises_prompt: bool) -> Iterator[str]:
    """The kinds of setting among these that a continued request could not honour.

    A continued request has the tokens so far in its prompt. vLLM's repetition penalty counts the prompt, and
    SGLang's does not. Presence and frequency penalties never do.
    """
    yield from (_KINDS[name] for name, value in settings.items() if value and name in _KINDS)
    if (settings.get("response_format") or {}).get("type", "text") != "text":
        yield GRAMMAR
    if not penalises_prompt and settings.get("repetition_penalty") not in (None, 1):
        yield REPETITION
    scores_prompt = settings.get("return_logprob") and settings.get("logprob_start_len") not in (None, -1)
    if scores_prompt or any(settings.get(name) is not None for name in _EVEN_IF_ZERO):
        yield SETTING
