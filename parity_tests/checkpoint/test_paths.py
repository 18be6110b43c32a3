from pathlib import Path

import pytest

from functrain._core.files import local_path

URLS = ["gs://bucket/x", "s3://bucket/x", "hdfs:///x", Path("gs://bucket/x")]


@pytest.mark.parametrize("url", URLS)
def test_a_url_is_no_local_path(url):
    with pytest.raises(ValueError, match=r"is a URL .* Mount the storage"):
        local_path(url)


@pytest.mark.parametrize("path", ["C:/runs/x", "runs/12:30/x", "12:30/x", "a:b", "/mnt/gs:/x"])
def test_a_colon_does_not_make_a_url(path):
    assert local_path(path) == Path(path)
