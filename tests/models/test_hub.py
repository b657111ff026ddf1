"""The real client, against a Hub on the loopback interface."""

import hashlib
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub as client
import pytest

import exactgrad as eg
from exactgrad.goldens.pretrained import PretrainedModel
from exactgrad.models import load, save
from support.checkpoints import tiny_model

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, file = self.path.split("/")[-2:]
        commit = self.server.main if revision == "main" else revision
        path = self.server.root / commit / file
        status = self.server.faults.get(file, 200 if path.exists() else 404)
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        if status == 404 and file not in self.server.faults:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def only_to(address, host, port, *_, **__):
    if (host, port) != address:
        pytest.fail(f"the client tried to reach {host}:{port}")
    return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", address)]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save(tiny_model("llama"), tmp_path / FIRST)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.main, server.faults = tmp_path, FIRST, {}
        cache, url = tmp_path / "cache", f"http://127.0.0.1:{server.server_port}"
        download = partial(client.hf_hub_download, cache_dir=cache, token=False)
        cached = partial(client.try_to_load_from_cache, cache_dir=cache)
        monkeypatch.setattr(client, "hf_hub_download", download)
        monkeypatch.setattr(client, "try_to_load_from_cache", cached)
        monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(client.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client.constants, "ENDPOINT", url)
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(client.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(socket, "getaddrinfo", partial(only_to, server.server_address))
        assert client.hf_hub_url("owner/model", "config.json").startswith(url)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("file", ["tokenizer.json", "generation_config.json", "model.safetensors"])
def test_an_error_of_the_hub_is_not_a_missing_file(hub, file, status):
    hub.faults[file] = status
    with pytest.raises(eg.FileError, match=f"{file} cannot be had from the Hub: .*{status}"):
        load("owner/model")
    hub.faults.clear()
    assert load("owner/model").config.eos_token_ids == (3,)


def test_a_mirrors_plain_404_is_a_missing_file(hub):
    hub.faults = {"tokenizer.json": 404, "generation_config.json": 404}
    assert load("owner/model").config.eos_token_ids == (3,)


def test_offline_the_cache_is_enough(hub, monkeypatch):
    for file in ("config.json", "model.safetensors"):
        client.hf_hub_download("owner/model", file)
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="without generation_config.json"):
        assert load("owner/model").config.eos_token_ids == (3,)


def test_only_a_commit_or_a_golden_holds_against_a_new_upload(hub, tmp_path):
    pins = PretrainedModel("owner/model").pins
    save(tiny_model("tied"), tmp_path / SECOND)
    hub.main = SECOND
    assert PretrainedModel("owner/model").pins == pins
    client.hf_hub_download("owner/model", "config.json")  # as any other program may
    with pytest.raises(eg.FileError, match="has changed"):
        PretrainedModel("owner/model").require_unchanged(pins)
    assert PretrainedModel(f"owner/model@{FIRST}").pins == pins
