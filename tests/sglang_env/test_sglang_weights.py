"""Versions on real SGLang, when its weights change without our being told."""

import json
from contextlib import contextmanager

import real_engines
import sglang_setup
from real_weights import OnARealServer


def admin(root, route, **body):
    real_engines.post(f"{root}/{route}", body, sglang_setup.ADMIN_KEY)


class TestOnSGLang(OnARealServer):
    @staticmethod
    def serve(folder, port):
        settings = {"skip-tokenizer-init": True, "enable-return-routed-experts": None}
        return sglang_setup.serve(folder, settings, port)

    @staticmethod
    def update(root, folder, label):
        admin(root, "update_weights_from_disk", model_path=folder, weight_version=label)

    @contextmanager
    def pause(self, root):
        admin(root, "pause_generation", mode="retract")
        yield
        admin(root, "continue_generation")

    @staticmethod
    def ask(root, prompt, tokens):
        params = {"max_new_tokens": tokens, "ignore_eos": True}
        body = {"input_ids": prompt, "return_logprob": True, "sampling_params": params}
        reply = json.loads(real_engines.post(f"{root}/generate", body))
        logprobs = [triple[0] for triple in reply["meta_info"]["output_token_logprobs"]]
        return reply["output_ids"], logprobs, reply["rl_checkpoint"][0]
