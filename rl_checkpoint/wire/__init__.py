"""What vLLM and SGLang say over HTTP. The gateway and the engines on a server both speak through it."""
