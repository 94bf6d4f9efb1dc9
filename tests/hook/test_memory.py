"""What was free on a real GPU before the trial, which only a run on such a GPU would otherwise check."""

import os
import unittest
from unittest import mock

import support  # noqa: F401
from sweep_hook import link
from sweep_hook.torch.memory import _free_bytes_before_trial


class FreeBytesTest(unittest.TestCase):
    def test_a_gpu_is_found_by_its_name_in_whatever_order_the_script_lists_them(self):
        visible = mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="MIG-7, 0,5")
        with visible, mock.patch.object(link, "FREE_BYTES_BY_GPU", {"0": 100, "MIG-7": 70}):
            self.assertEqual([_free_bytes_before_trial(gpu) for gpu in range(4)], [70, 100, None, None])
