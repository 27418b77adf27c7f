"""prime-rl's own inference server, with the command line of vLLM in the place of its configuration."""

import uvloop
from prime_rl.inference.vllm import server

if __name__ == "__main__":
    from vllm.entrypoints.openai.api_server import run_server

    arguments = server.make_arg_parser(server.FlexibleArgumentParser()).parse_args()
    arguments.worker_extension_cls = server.WORKER_EXTENSION_CLS["filesystem"]
    arguments.liveness_timeout_seconds = 30
    uvloop.run(run_server(arguments))
