"""Which weights a server has, and which stored tokens are theirs."""
