"""Hub ids, against a small stand-in for the hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import checkpoints
import gguf_files
import pytest
from huggingface_hub import constants, hf_hub_download

import jaxgen

REFUSALS = {"gated": (403, "GatedRepo"), "unknown": (404, "RepoNotFound"), "busy": (400, "Other")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, repository, _, revision, name = [*self.path.split("/", 5), "", ""][:6]
        file, body = self.server.root / repository / name, b""
        status, code = REFUSALS.get(repository) or self.server.refusals.get(name, (200, None))
        if not code and revision not in ("main", "a" * 40):
            status, code = 404, "RevisionNotFound"
        elif not code and not file.is_file():
            status, code = 404, "EntryNotFound"
        elif not code:
            body = file.read_bytes()
        self.server.requests.append((self.command, name))
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        return body

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            self.server.requests.append(("LIST", ""))
            folder = self.server.root / self.path.split("/")[4]
            files = (str(file.relative_to(folder)) for file in folder.rglob("*"))
            entries = [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(entries).encode())
            return
        self.wfile.write(self.do_HEAD()[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.requests, server.refusals, server.cut = tmp_path, [], {}, None
    (checkpoints.write_tiny(tmp_path / "sharded", "phi3") / "pytorch_model.bin").write_text("large")
    monkeypatch.setenv("JAXGEN_CACHE", str(tmp_path / "own"))
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def downloads(hub):
    return {name for method, name in hub.requests if method == "GET"}


def test_downloads_what_it_needs_and_then_needs_no_network(hub):
    jaxgen.load_tokenizer("me/sharded")
    small = {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert downloads(hub) == small
    jaxgen.load("me/sharded", kernels="reference")
    shards = {"model-0.safetensors", "model-1.safetensors", "model.safetensors.index.json"}
    assert downloads(hub) == small | shards

    hub.requests.clear()
    assert jaxgen.load("me/sharded", kernels="reference").model.config.family == "phi3"
    assert hub.requests == []


def test_a_gguf_within_a_repository(hub):
    (hub.root / "small" / "f32").mkdir(parents=True)
    gguf_files.write_tiny(hub.root / "small" / "whole.gguf")
    gguf_files.write_tiny(hub.root / "small" / "f32" / "x.gguf", split_max_tensors=12)
    first, second = (f"f32/x-0000{part}-of-00002.gguf" for part in (1, 2))
    for name in ("me/small", "me/small/absent.gguf"):
        with pytest.raises(jaxgen.CheckpointError, match=f"GGUF files: {first}, whole.gguf. Name"):
            jaxgen.load(name)
    jaxgen.load_tokenizer(f"me/small/{second}")
    assert downloads(hub) == {first}
    jaxgen.load(f"me/small/{first}", kernels="reference")
    assert downloads(hub) == {first, second}

    hub.requests.clear()
    assert jaxgen.load(f"me/small/{first}", kernels="reference").model.config.layers == 2
    assert hub.requests == []


@pytest.mark.parametrize("also", [[], ["config.json"]])
def test_a_repository_in_another_format(hub, also):
    folder = checkpoints.write_tiny(hub.root / "onnx")
    (folder / "model.safetensors").rename(folder / "model.onnx")
    for name in also:
        (folder / name).unlink()
    with pytest.raises(jaxgen.CheckpointError, match="me/onnx holds an ONNX model"):
        jaxgen.load("me/onnx")


def test_an_unknown_architecture_downloads_no_weights(hub):
    checkpoints.write_tiny(hub.root / "other", model_type="mamba")
    with pytest.raises(jaxgen.CheckpointError, match="mamba"):
        jaxgen.load("me/other")
    assert downloads(hub) == {"config.json"}


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("me/gated", None, "me/gated is gated.*hf auth login"),
        ("me/unknown", None, "me/unknown is neither a folder nor a repository"),
        ("me/busy", None, "me/busy .*hub"),
        ("me/sharded", "v9", "no revision 'v9'"),
        ("me/empty", None, "me/empty has no config.json"),
        ("not a name", None, "neither a folder nor a repository"),
    ],
)
def test_refusals(hub, name, revision, message):
    with pytest.raises(jaxgen.CheckpointError, match=message):
        jaxgen.load(name, revision=revision)


def test_offline_with_nothing_cached(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(jaxgen.CheckpointError, match="not in the cache"):
        jaxgen.load("me/sharded")


def test_a_file_that_the_hub_withholds_is_not_taken_to_be_absent(hub):
    hub.refusals["tokenizer_config.json"] = 403, "Other"
    with pytest.raises(jaxgen.CheckpointError, match=r"tokenizer_config\.json|403"):
        jaxgen.load("me/sharded")


def test_a_download_that_is_cut_off(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    jaxgen.load_tokenizer("me/sharded")
    hub.cut = 0
    with pytest.raises(jaxgen.CheckpointError, match="Run this again"):
        jaxgen.load("me/sharded")


def test_offline_with_a_cache_that_another_program_filled(hub, monkeypatch):
    for file in (hub.root / "sharded").iterdir():
        hf_hub_download("me/sharded", file.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="out of reach.*taken to be complete"):
        assert jaxgen.load("me/sharded", kernels="reference").tokenizer.has_chat_template
