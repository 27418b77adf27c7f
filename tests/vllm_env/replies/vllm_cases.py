"""Generates requests to each of vLLM's routes, for the reciter."""

import reciter
from differential import Case, Draws

TOWN = {"type": "object", "properties": {"town": {"enum": ["Oslo", "猫"]}}, "required": ["town"]}
TOWN["additionalProperties"] = False
WEATHER = {"name": "weather", "parameters": TOWN}


class VLLMDraws(Draws):
    """Answers are left to chance only where the server `keys_noise`, and so draws the same after a cut."""

    def __init__(self, seed, tokenizer, *, keys_noise=False, reasons=False):
        super().__init__(seed)
        self._tokenizer, self._keys_noise, self._reasons = tokenizer, keys_noise, reasons
        self._routes = [self.chat] * 8 + [self.completion] * 5 + [self.responses, self.messages]
        self._routes += [self.tokens] * 2

    def case(self, route=None):
        route, streams = route or self.choice(self._routes), self.chance(0.55)
        has_usage = streams and route not in (self.responses, self.messages) and self.chance(0.5)
        parses_stream = self._reasons and streams and route not in (self.completion, self.tokens)
        self._counts_in_stream = parses_stream and (has_usage or route == self.responses)
        path, body = route()
        if parses_stream:
            body = self._with_one_answer(body)
        body |= {"stream": True} if streams else {}
        if has_usage:
            body["stream_options"] = {"include_usage": True} | self.some(0.4, continuous_usage_stats=True)
        headers = {"X-Request-Id": f"r{self.getrandbits(32)}"} if self.chance(0.2) else {}
        return Case(path, {"model": "reciter"} | body, headers, self.cuts())

    def _with_one_answer(self, body):
        """vLLM's reasoning parser gives two requests to the server itself different streams, where text lags
        behind the ids: by where a chunk happens to end, it loses a tool call, an end token's text, or a part
        of its count of reasoning tokens. Such a request has no one right answer.
        """
        lagging = ["ignore_eos", "include_stop_str_in_output"]
        if self._counts_in_stream or "tools" in body:
            lagging += ["stop", "stop_sequences", "stop_token_ids", "include_reasoning"]
        return {name: value for name, value in body.items() if name not in lagging}

    def sampling(self):
        limit = self.choice([1, 3, 8, 15, 25, 50, 70])
        settings = {"max_tokens": limit, "temperature": self.choice([0, 0.7, 1])}
        settings |= {"seed": self.getrandbits(31)} if self._keys_noise or self.chance(0.3) else {}
        settings |= self.some(0.45, stop=self.stops())
        settings |= self.some(0.25, include_stop_str_in_output=True, skip_special_tokens=False)
        settings |= self.some(0.25, stream_interval=self.randint(2, 9))
        settings |= self.some(0.1, stop_token_ids=self._tokenizer.encode(self.choice(["END", ".", " the"])))
        settings |= self.some(0.04, ignore_eos=True, presence_penalty=0.5, repetition_penalty=1.1)
        if self.chance(0.15):  # The token that takes a forbidden end's place must not be left to chance.
            settings |= {"min_tokens": self.randint(1, limit), "temperature": 0}
        if self.chance(0.2):
            settings |= {"n": self.randint(2, 3), "temperature": 1, "min_tokens": 0}
        if self.chance(0.02):
            settings |= self.choice([{"max_tokens": 5000}, {"top_p": 2}, {"logit_bias": {"99999": 1}}])
        return settings

    def completion(self):
        prompts = [
            self.ids(self._tokenizer, has_noise=self._keys_noise) for _ in range(1 + self.chance(0.15))
        ]
        texts = [self._tokenizer.decode(ids) for ids in prompts]
        if self.chance(0.4) and self._tokenizer(texts)["input_ids"] == prompts:
            prompts = texts
        body = {"prompt": prompts if len(prompts) > 1 else prompts[0]} | self.sampling()
        body |= self.some(0.4, logprobs=self.choice([0, 1, 5]), return_token_ids=True)
        body |= self.some(0.15, return_tokens_as_token_ids=True) | self.some(0.03, echo=True, new_knob=1)
        return "/v1/completions", body

    def tokens(self):
        params = self.sampling() | self.some(0.5, logprobs=self.choice([0, 2]))
        if self.chance(0.2) and "ignore_eos" not in params and "min_tokens" not in params:
            del params["max_tokens"]
        body = {"token_ids": self.ids(self._tokenizer, has_noise=self._keys_noise), "sampling_params": params}
        return "/inference/v1/generate", body | self.some(0.3, return_token_ids=True, output_mode="text")

    def _message(self, *, calls=0, content=None):
        def words(most):
            return self.words(most, has_noise=self._keys_noise)

        while True:
            thought = words(4).encode("ascii", "ignore").decode() if self._counts_in_stream else words(4)
            script = (
                f"<think>{thought}</think>"
                if self._counts_in_stream or (self._reasons and self.chance(0.9))
                else ""
            )
            script += words(6) if content is None else content
            script += (
                "\n".join(reciter.CALL % self.choice(["Oslo", "猫"]) for _ in range(calls)) + reciter.END
            )
            if len(self._tokenizer.encode(script)) < reciter.SPAN - 14:
                return {"role": "user", "content": reciter.for_chat(self._tokenizer, script)}
            calls = min(calls, 1)

    def chat(self):
        body = self.sampling() | self.some(0.3, return_token_ids=True)
        if self.chance(0.35):
            body |= {"logprobs": True} | self.some(0.6, top_logprobs=self.choice([0, 1, 5]))
            body |= self.some(0.2, return_tokens_as_token_ids=True)
        body |= self.some(
            0.03 * self._reasons, include_reasoning=False, chat_template_kwargs={"enable_thinking": False}
        )
        if self.chance(0.5):
            body["tools"] = [{"type": "function", "function": WEATHER | self.some(0.4, strict=True)}]
            named = {"type": "function", "function": {"name": "weather"}}
            body |= self.some(
                0.2, parallel_tool_calls=False, tool_choice=self.choice(["none", "required", named])
            )
            message = self._message(calls=self.choice([0, 1, 1, 2]))
        elif self.chance(0.2):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "town", "schema": TOWN}}
            message = self._message(content='{"town": "Oslo"}')
        else:
            message = self._message()
        has_grammar = "response_format" in body or "tools" in body
        if (
            has_grammar and not self._keys_noise
        ):  # A grammar may forbid the script, and leave the rest to chance.
            body |= {"temperature": 0, "n": 1}
        return "/v1/chat/completions", body | {"messages": [message]}

    def responses(self):
        calls = self.randint(0, 1)
        body = {
            "input": [self._message(calls=calls)],
            "max_output_tokens": self.choice([8, 70]),
            "temperature": 0,
        }
        return "/v1/responses", body | ({"tools": [{"type": "function"} | WEATHER]} if calls else {})

    def messages(self):
        calls = self.randint(0, 1)
        body = {
            "messages": [self._message(calls=calls)],
            "max_tokens": self.choice([8, 70]),
            "temperature": 0,
        }
        body |= self.some(0.3, stop_sequences=self.stops())
        return "/v1/messages", body | (
            {"tools": [{"name": "weather", "input_schema": TOWN}]} if calls else {}
        )
