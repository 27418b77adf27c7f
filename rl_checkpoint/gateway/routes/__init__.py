"""The generation routes that the gateway records. Each has a handler that knows its requests and replies.

base.py has the interface, and is the place to start. vllm.py, chat.py, sglang.py and skyrl.py have the routes
whose answers are continued from their tokens. whole.py handles every other generation.
"""
