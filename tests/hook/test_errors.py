import unittest

import support  # noqa: F401
from sweep_hook.errors import is_out_of_memory


class OutOfMemoryTest(unittest.TestCase):
    def test_the_hosts_and_the_gpus_errors_count_and_others_do_not(self):
        for error, expected in [
            (MemoryError(), True),
            (type("_ArrayMemoryError", (MemoryError,), {})("Unable to allocate 8 GiB"), True),
            (type("OutOfMemoryError", (RuntimeError,), {})("Tried to allocate 2 GiB"), True),
            (RuntimeError("CUDA error: out of memory"), True),
            (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
            (OSError(12, "Cannot allocate memory"), True),
            (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        ]:
            self.assertEqual(is_out_of_memory(error), expected, error)
