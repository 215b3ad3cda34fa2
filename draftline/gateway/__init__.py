"""The APIs of OpenAI and Anthropic, as a thin layer over `draftline_client`."""
