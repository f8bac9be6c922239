"""What the server's tests share."""

import socket

import openai

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def client_for(port, api_key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    url = f"http://{HOST}:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=direct)


def user(content):
    return [{"role": "user", "content": content}]


def streamed_text(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(c.delta.content or "" if hasattr(c, "delta") else c.text for c in choices)
