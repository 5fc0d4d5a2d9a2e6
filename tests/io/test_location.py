import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import impute_dask as imp
from impute_dask.io.location import CREDENTIALS_PATTERN, refuse_credentials, without_credentials
from tests.support import write


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:secret@bucket/table",
        "HTTPS://token@example.invalid/table",
        "https://example.invalid/table?anything",
        "az://container/table?a=1&SIG=secret",
        "s3://bucket/table?X-Amz-Signature=secret",
    ],
)
def test_credentials_are_recognised_without_regex_flags(url):
    assert re.search(CREDENTIALS_PATTERN, url)
    with pytest.raises(imp.InputError, match="holds credentials"):
        refuse_credentials(url)


@pytest.mark.parametrize("url", ["s3://bucket/part-?.parquet", "abfs://container@account/table"])
def test_a_glob_or_a_container_is_no_credential(url):
    refuse_credentials(url)


def test_only_the_user_and_password_are_removed_for_display():
    shown = without_credentials("http://me:p@ss@example.invalid:4200/a@b")
    assert shown == "http://example.invalid:4200/a@b"


@pytest.mark.parametrize("tells_size", [True, False])
def test_a_web_server_without_range_requests_is_downloaded_from(tmp_path, tells_size):
    content = write(tmp_path / "a.parquet", {"x": [1.0, None, 3.0]}).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            if tells_size:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.parquet"
        imp.run(url, tmp_path / "out", method="mean")
        server.shutdown()
    assert imp.audit(tmp_path / "out")["value_float"].to_pylist() == [2]


@pytest.mark.parametrize("source", ["in", "in/a"])
def test_links_that_lead_to_each_other_are_refused(tmp_path, source):
    write(tmp_path / "in/x.parquet", {"x": [1, None]})
    (tmp_path / "in/a").symlink_to("b")
    (tmp_path / "in/b").symlink_to("a")
    with pytest.raises(imp.InputError, match="loop of symbolic links"):
        imp.run(tmp_path / source, tmp_path / "out", method="mean")
