"""OpenAI's Responses API, without a store: `POST /v1/responses`."""
