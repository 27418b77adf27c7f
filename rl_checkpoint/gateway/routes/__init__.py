"""The routes that the gateway records. Each file knows the requests and replies of one."""
