import gzip
import hashlib
import http.server
import io
import pickle
import tarfile
import threading

import numpy as np
import pytest
import torch

from fedthorn.catalog import TASKS
from fedthorn.errors import FedthornError
from fedthorn.tasks import tables
from fedthorn.tasks.datasets import cifar, fashion_mnist, sources
from fedthorn.tasks.datasets.sources import Download, Source, decoded, fetch, fetch_all

CHECKSUM = f"sha256:{hashlib.sha256(b'data').hexdigest()}"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(404 if self.path == "/gone" else 200)
        self.send_header("Content-Length", "99" if self.path == "/cut" else len(self.server.body))
        self.end_headers()
        self.wfile.write(self.server.body)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.body = b"data"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_file_is_downloaded_once(server, cache):
    for _ in range(2):
        path = fetch("set", ["a.bin"], Download(f"{server.url}/a", CHECKSUM), None)
        assert (path, path.read_bytes()) == (cache / "set" / "a.bin", b"data")
    assert server.requests == ["/a"]


@pytest.mark.parametrize("fault", ["gone", "cut"])
def test_a_failed_download_keeps_no_part_and_names_all_that_is_missing(fault, server, cache):
    names = ("a", fault, "z")
    files = [Source([f"{name}.bin"], Download(f"{server.url}/{name}", CHECKSUM)) for name in names]
    with pytest.raises(FedthornError, match=rf"put {fault}\.bin .*, z\.bin .* in .*set$"):
        fetch_all("set", files, None)
    assert [path.name for path in (cache / "set").iterdir()] == ["a.bin"]


@pytest.fixture
def everywhere(server, monkeypatch):
    """The server, standing in for every address."""
    opener = sources.urllib.request.urlopen
    monkeypatch.setattr(sources.urllib.request, "urlopen", lambda _, **k: opener(server.url, **k))
    return server


@pytest.mark.parametrize("page", [b"<html>This domain is for sale</html>", b""])
@pytest.mark.parametrize(
    "name", ["fashion-mnist", "cifar10", "cifar100", "shakespeare", "hapt", *tables.TABLES]
)
def test_a_parked_page_is_never_cached(name, page, everywhere, cache):
    everywhere.body = page
    with pytest.raises(FedthornError, match="another file came instead"):
        tables.load_table(name) if name in tables.TABLES else TASKS.build(name)
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_the_real_files_pass_their_checks(everywhere, cache, data_dir):
    everywhere.body = (data_dir / "german" / "german.data").read_bytes()
    assert len(tables.load_table("german").labels) == 1000
    for name, checksum in tables.CHECKSUMS.items():
        for path in data_dir.glob(f"*/{name}.gz"):
            assert hashlib.sha256(gzip.decompress(path.read_bytes())).hexdigest() == checksum
    everywhere.body = (data_dir / "shakespeare" / "pg100.txt.gz").read_bytes()
    assert TASKS.build("shakespeare(stride=1000)").classes == 80
    assert (cache / "shakespeare" / "shakespeare.txt.gz").read_bytes() == everywhere.body


def test_addresses_and_checksums_are_torchvisions():
    from torchvision.datasets import CIFAR10, CIFAR100, FashionMNIST

    assert fashion_mnist.URL in FashionMNIST.mirrors
    ours = {name: fashion_mnist.CHECKSUMS[key] for key, name in fashion_mnist.FILES.items()}
    assert ours == {name: f"md5:{md5}" for name, md5 in FashionMNIST.resources}
    for (name, checksum), kind in zip(cifar.ARCHIVES.values(), (CIFAR10, CIFAR100), strict=True):
        assert (cifar.URL + name, checksum) == (kind.url, f"md5:{kind.tgz_md5}")


@pytest.mark.parametrize(("name", "label"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_is_read_from_the_authors_archive(name, label, everywhere, cache, monkeypatch):
    from torchvision import datasets

    kind, packed = getattr(datasets, name.upper()), io.BytesIO()
    planes = np.repeat(np.uint8([10, 20, 30]), 32 * 32)  # a row is all red, all green, all blue
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for member, _ in [*kind.train_list, *kind.test_list, (kind.meta["filename"], None)]:
            batch = {"data": planes[None], label: [3 if "test" in member else 7]}
            content = pickle.dumps(batch | {kind.meta["key"]: []})
            entry = tarfile.TarInfo(f"{kind.base_folder}/{member}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    everywhere.body = packed.getvalue()
    checksum = f"md5:{hashlib.md5(everywhere.body).hexdigest()}"
    monkeypatch.setitem(cifar.ARCHIVES, name, (kind.filename, checksum))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    task = TASKS.build(name)
    assert (task.train.y.tolist(), task.test.y.tolist()) == ([7] * len(kind.train_list), [3])
    assert task.test.x[0, :, 5, 9].tolist() == [10, 20, 30]


def test_nothing_is_downloaded_given_a_data_folder(server, tmp_path):
    with pytest.raises(FedthornError, match=r"put a\.bin"):
        fetch("set", ["a.bin"], Download(server.url, CHECKSUM), tmp_path)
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
