"""The official client. It is apart from server.py, which the benchmarks use without it."""

import openai


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
