"""`LLM`: a cluster that a script starts and owns, with the calls of vLLM's class of that name."""
