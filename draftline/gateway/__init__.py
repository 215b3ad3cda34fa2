"""The OpenAI API, as a thin layer over `draftline_client`."""
