"""Generates requests to SGLang, for the reciter."""

import reciter
from differential import Case, Draws


class SGLangDraws(Draws):
    def __init__(self, seed, tokenizer):
        super().__init__(seed)
        self._tokenizer = tokenizer

    def case(self):
        path, body = self.generate() if self.chance(0.85) else self.chat()
        return Case(path, body | self.some(0.55, stream=True), {}, self.cuts())

    def generate(self):
        limit = self.choice([1, 3, 8, 15, 25])
        params = {"max_new_tokens": limit, "temperature": self.choice([0, 0.7, 1])}
        # A seeded draw depends on whether any request in its batch truncates, so all do.
        params |= {"top_k": 50, "sampling_seed": self.getrandbits(31)} | self.some(0.45, stop=self.stops())
        params |= self.some(
            0.25, no_stop_trim=True, skip_special_tokens=False, stream_interval=self.randint(2, 9)
        )
        params |= self.some(0.12, stop_token_ids=self._tokenizer.encode(self.choice(["END", ".", " the"])))
        params |= self.some(0.12, min_new_tokens=self.randint(1, limit), ignore_eos=True, n=2)
        params |= self.some(0.05, presence_penalty=0.5, repetition_penalty=1.1) | self.some(0.02, top_p=2)
        prompts = [self.ids(self._tokenizer, has_noise=True) for _ in range(1 + self.chance(0.15))]
        texts = [self._tokenizer.decode(ids) for ids in prompts]
        is_text = self.chance(0.3) and self._tokenizer(texts)["input_ids"] == prompts
        name, prompts = ("text", texts) if is_text else ("input_ids", prompts)
        body = {name: prompts if len(prompts) > 1 else prompts[0], "sampling_params": params}
        if self.chance(0.5):
            body |= {"return_logprob": True} | self.some(
                0.4, top_logprobs_num=3, return_text_in_logprobs=True
            )
        return "/generate", body | self.some(0.15, return_prompt_token_ids=True)

    def chat(self):
        script = reciter.for_chat(self._tokenizer, self.words(10, has_noise=True) + reciter.END)
        body = {
            "model": "reciter",
            "messages": [{"role": "user", "content": script}],
            "max_tokens": 20,
            "top_k": 50,
        }
        return "/v1/chat/completions", body | {"seed": self.getrandbits(31)} | self.some(
            0.3, stop=self.stops()
        )
