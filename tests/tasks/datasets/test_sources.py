import http.server
import threading

import pytest
import torch

from fedthorn.errors import FedthornError
from fedthorn.tasks.datasets.sources import Source, decoded, fetch, fetch_all


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Length", "99" if self.path == "/cut" else "4")
        self.end_headers()
        self.wfile.write(b"data")


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once(server, cache):
    for _ in range(2):
        path = fetch("set", ["a.bin"], f"{server.url}/a", None)
        assert (path, path.read_bytes()) == (cache / "set" / "a.bin", b"data")
    assert server.requests == ["/a"]


@pytest.mark.parametrize("fault", ["gone", "cut"])
def test_a_failed_download_keeps_no_part_and_names_all_that_is_missing(fault, server, cache):
    sources = [Source([f"{name}.bin"], f"{server.url}/{name}") for name in ("a", fault, "z")]
    with pytest.raises(FedthornError, match=rf"put {fault}\.bin .*, z\.bin .* in .*set$"):
        fetch_all("set", sources, None)
    assert [path.name for path in (cache / "set").iterdir()] == ["a.bin"]


def test_nothing_is_downloaded_given_a_data_folder(server, tmp_path):
    with pytest.raises(FedthornError, match=r"put a\.bin"):
        fetch("set", ["a.bin"], server.url, tmp_path)
    assert not server.requests


def test_a_file_is_found_under_any_name_in_the_folder_or_its_subfolder(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "b.bin").touch()
    for folder in (tmp_path, tmp_path / "set"):
        assert fetch("set", ["a.bin", "b.bin"], None, folder) == tmp_path / "set" / "b.bin"


def test_decoding_is_repeated_only_when_a_file_changes(tmp_path, cache):
    path, calls = tmp_path / "numbers", []

    def decode():
        calls.append(path.read_text())
        return {"x": torch.tensor(int(path.read_text()))}

    for text in ("1", "22"):
        path.write_text(text)
        assert [int(decoded("set", [path], decode)["x"]) for _ in range(2)] == [int(text)] * 2
    assert calls == ["1", "22"]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, cache):
    cache.touch()
    assert decoded("set", [cache], lambda: {"x": torch.ones(1)})["x"] == 1
