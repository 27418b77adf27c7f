"""The HTTP protocols of vLLM and SGLang, for the gateway and for the engines that use a server.

`client.py` does all the I/O, and `monitor.py` and `probes.py` ask a server about itself through it. The other
modules only build requests and parse replies.
"""
