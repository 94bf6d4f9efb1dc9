import unittest
from unittest import mock

import support  # noqa: F401
from sweep_hook import link
from sweep_hook.torch import recorder

MIB = 1 << 20


class BudgetTest(unittest.TestCase):
    def has_room_for_ops(self, nodes, cap_bytes):
        resident = mock.patch.object(recorder, "_resident_bytes_with_files", return_value=400 * MIB)
        with resident, mock.patch.object(link, "HOST_CAP_BYTES", cap_bytes):
            return recorder._has_room_for_ops(nodes)

    def test_ops_are_left_out_of_a_very_long_pass_or_near_the_cap(self):
        self.assertTrue(self.has_room_for_ops(18_000, None))
        self.assertFalse(self.has_room_for_ops(180_000, None))
        self.assertFalse(self.has_room_for_ops(18_000, 1024 * MIB))

    def test_a_pass_whose_records_cannot_fit_is_given_up_and_not_blamed_on_the_script(self):
        with mock.patch.object(link, "end_trial", side_effect=SystemExit) as end, self.assertRaises(SystemExit):
            self.has_room_for_ops(128_000, 1024 * MIB)
        self.assertIn("about 1000 MiB, and only 624 MiB are left under the cap", end.call_args.kwargs["reason"])
