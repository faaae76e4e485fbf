"""Downloads, against a server on loopback only."""

import dataclasses
import hashlib
import multiprocessing
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from data_files import assert_arrays_equal, assert_load_error, create_binary_files, encode_tar, make_arrays

from cifar_runs.data import load_dataset
from cifar_runs.data.dataset import DatasetContent, Split
from cifar_runs.data.releases import RELEASES

ARRAYS = make_arrays()
ARCHIVE = encode_tar(create_binary_files(ARRAYS))
ARCHIVE_NAME = "cifar-10-binary.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == f"/{ARCHIVE_NAME}":
            status, length, body = 301, 0, b""
        else:
            self.server.download_count += 1
            status, length, body = (
                self.server.queued_replies.pop(0) if self.server.queued_replies else self.server.default_reply
            )
        if status is None:  # the connection is dropped without a response
            return
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXFEAT_CACHE", str(tmp_path / "un caché"))
    return tmp_path / "un caché"


@pytest.fixture(autouse=True)
def server(cache, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.download_count, server.default_reply = 0, (200, len(ARCHIVE), ARCHIVE)
        server.queued_replies = []  # sent in order, before `default_reply`
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
        patched_release = dataclasses.replace(
            RELEASES["cifar10"],
            url=f"http://127.0.0.1:{server.server_port}/{ARCHIVE_NAME}",
            md5=hashlib.md5(ARCHIVE).hexdigest(),
            digest=DatasetContent(Split(*ARRAYS[:2]), Split(*ARRAYS[2:]), 10).compute_digest(),
        )
        monkeypatch.setitem(RELEASES, "cifar10", patched_release)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_download_follows_redirects_and_is_cached(server, cache):
    assert_arrays_equal(load_dataset("cifar10"), ARRAYS)
    (cache / ARCHIVE_NAME).unlink()
    assert load_dataset("cifar10").official
    assert server.download_count == 1


def load_after_barrier(release, barrier):
    RELEASES["cifar10"] = release
    barrier.wait(60)
    assert_arrays_equal(load_dataset("cifar10"), ARRAYS)


def test_concurrent_processes_download_once(server):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    processes = [context.Process(target=load_after_barrier, args=(RELEASES["cifar10"], barrier)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert server.download_count == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, 0, b""), "404"),
        ((200, 6, b"<html>"), "wrong checksum"),
        ((200, len(ARCHIVE), ARCHIVE[:1000]), "IncompleteRead"),
    ],
    ids=["missing", "HTML", "truncated"],
)
def test_failed_download_leaves_no_file_and_accepts_a_manual_copy(server, cache, reply, cause):
    server.default_reply = reply
    assert_load_error("cifar10", None, cause, RELEASES["cifar10"].url, "--data", cache / ARCHIVE_NAME)
    assert [path for path in cache.iterdir() if path.suffix != ".lock"] == []
    (cache / ARCHIVE_NAME).write_bytes(ARCHIVE)
    assert_arrays_equal(load_dataset("cifar10"), ARRAYS)
    assert server.download_count == 5


def test_download_retries_after_each_failure_type(server):
    server.queued_replies = [(None, 0, b""), (200, len(ARCHIVE), ARCHIVE[:1000]), (503, 0, b""), (200, 6, b"<html>")]
    assert_arrays_equal(load_dataset("cifar10"), ARRAYS)
    assert server.download_count == 5


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_corrupt_cache_is_restored_from_the_archive(server, cache, damage):
    load_dataset("cifar10")
    batch = cache / "cifar-10-batches-bin/data_batch_4.bin"
    batch.write_bytes(damage(batch.read_bytes()))
    assert_arrays_equal(load_dataset("cifar10"), ARRAYS)
    assert server.download_count == 1


def test_unwritable_cache_raises(cache):
    cache.write_text("a file")
    assert_load_error("cifar10", None, cache, "MIXFEAT_CACHE")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_drawn_only_on_a_terminal(monkeypatch, capsys, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    load_dataset("cifar10")
    output = capsys.readouterr()
    assert ("CIFAR-10" in output.err, output.out) == (terminal, "")
