"""`doomed_trainer.py FOLDER` generates on vLLM twice: to the end, and until it kills itself in mid-flight.

FOLDER/whole and FOLDER/killed are the two stores. The kill takes the whole process group, vLLM's core too.
"""

import asyncio
import dataclasses
import os
import signal
import sys

from vllm_setup import PROMPTS, SETTINGS, TOKENS, start_llm

from rl_checkpoint import Checkpointer
from rl_checkpoint.engines.vllm import VLLMEngine

# A stop string is the text of these tokens of its call, and the cut falls between them.
STOP_SPAN = range(3, 15)


def begin(capture, tokenizer, stops, names):
    for call_id, prompt in PROMPTS.items():
        if (name := call_id.split("/")[0]) in names:
            sampling = dataclasses.replace(SETTINGS[name], stop=stops.get(call_id, ())).to_dict()
            capture.begin(call_id, tokenizer.encode(prompt), max_new_tokens=TOKENS, sampling=sampling)


async def main(folder):
    llm = start_llm()
    tokenizer = llm.tokenizer
    with Checkpointer(f"{folder}/whole") as run:
        capture = run.capture("worker")
        engine = VLLMEngine(llm, capture)
        begin(capture, tokenizer, {}, ["stop"])
        await asyncio.gather(*map(engine.generate, capture.calls()))
        stops = {}
        for call_id in capture.calls():
            stops[call_id] = tokenizer.decode(capture.prefix(call_id).token_ids[STOP_SPAN].tolist())
            capture.release(call_id)
        begin(capture, tokenizer, stops, SETTINGS)
        await asyncio.gather(*map(engine.generate, capture.calls()))
        run.save(0, [capture], state={})

    run = Checkpointer(f"{folder}/killed")
    capture = run.capture("worker")
    engine = VLLMEngine(llm, capture)
    begin(capture, tokenizer, stops, SETTINGS)
    running = asyncio.gather(*map(engine.generate, capture.calls()))
    while min(len(capture.prefix(call_id).token_ids) for call_id in PROMPTS) < STOP_SPAN.start + 3:
        assert not running.done(), running.result()
        await asyncio.sleep(0.01)
    run.save(0, [capture], state={})
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
