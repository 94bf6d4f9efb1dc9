"""Which requests count as reads. These tests only describe requests, and send none."""

import unittest

import support  # noqa: F401
from sweep_hook.guard.network import policy
from sweep_hook.guard.network.request import Request


def is_read(line):
    method, url = line.split()
    return policy.is_read(Request(method, "proxy", 3128, url, ()))


class ReadsByOtherMethods(unittest.TestCase):
    def test_what_a_download_depends_on_is_a_read(self):
        for line in (
            "POST https://huggingface.co/api/datasets/lab/set/paths-info/refs%2Fconvert%2Fparquet",
            "POST https://mirror.example/hf/api/models/gpt2/paths-info/main",
            "POST https://api.kaggle.com/v1/datasets.DatasetApiService/DownloadDataset",
            "POST https://oauth2.googleapis.com/token",
            "POST https://login.microsoftonline.com/tenant/oauth2/v2.0/token",
            "POST https://sts.us-east-1.amazonaws.com/",
            "PUT http://169.254.169.254/latest/api/token",
        ):
            self.assertTrue(is_read(line), line)

    def test_a_write_that_resembles_one_is_not(self):
        for line in (
            "POST https://huggingface.co/api/models/lab/paths-info/commit/main",
            "POST https://huggingface.co/api/models/lab/tiny/commit/main?x=/api/models/a/paths-info/main",
            "DELETE https://huggingface.co/api/models/lab/tiny/paths-info/main",
            "POST https://huggingface.co/oauth/token",
            "POST https://api.kaggle.com/v1/datasets.DatasetApiService/DeleteDataset",
            "POST https://oauth2.googleapis.com/revoke",
            "POST https://sts.s3.amazonaws.com/",
            "POST https://example.org/runs?_method=GET",
        ):
            self.assertFalse(is_read(line), line)
