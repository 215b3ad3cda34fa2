"""The served cases: one streaming OpenAI-protocol load, sent to Draftline and to vLLM's server alike."""
