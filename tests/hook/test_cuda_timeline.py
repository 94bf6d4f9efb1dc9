import unittest

from support import USER_FOLDER
from sweep_hook.observer import Event
from sweep_hook.torch import cuda_timeline
from sweep_hook.torch.timeline import Entry, MemoryChange, OutOfMemory, PhaseEvent


def action(name, address, size, line):
    frames = [{"filename": f"{USER_FOLDER}/train.py", "line": line}]
    return {"action": name, "addr": address, "size": size, "frames": frames}


def merge(timeline, trace, live_sizes, ran_out=False):
    """The history is that of a later chunk: 1000 changes have come before it."""
    blocks = [{"state": "active_allocated", "address": address, "size": size} for address, size in live_sizes.items()]
    snapshot = {"device_traces": [trace], "segments": [{"device": 0, "blocks": blocks}]}
    end_position = 1000 + sum(item["action"] != "oom" for item in trace)
    return cuda_timeline.merge(timeline, snapshot, 0, end_position, ran_out)


def profiled(address, size, device="cuda:0"):
    return Entry(MemoryChange(address, size, device, 0, 0))


def summary(timeline):
    return [(record.bytes, record.requested_bytes, record.line.site.user[1]) for record, _, _ in timeline]


class MergeTest(unittest.TestCase):
    def test_a_profiled_change_gets_its_line_and_other_devices_are_left_out(self):
        merged = merge([profiled(9, 4, "cpu"), profiled(100, 512)], [action("alloc", 100, 500, line=3)], {100: 512})
        self.assertEqual(summary(merged), [(512, 500, 3)])

    def test_what_the_profiler_missed_takes_its_place_with_the_size_of_its_block(self):
        trace = [action("alloc", 100, 600, line=1), action("alloc", 200, 600, line=2), action("alloc", 300, 4, line=3)]
        merged = merge([profiled(300, 512)], trace, {100: 4096})
        self.assertEqual(summary(merged), [(4096, 600, 1), (1024, 600, 2), (512, 4, 3)])

    def test_what_the_profiler_missed_stays_on_its_side_of_a_phase_event_and_is_not_lost_at_the_end(self):
        event = PhaseEvent(Event.UPDATE_END, 1, history_positions={0: 1001})
        trace = [action("alloc", 100, 512, line=1), action("free_requested", 100, 512, line=2)]
        before, middle, after = (entry.record for entry in merge([Entry(event)], trace, {}))
        self.assertEqual((before.bytes, middle, after.bytes), (512, event, -512))

    def test_a_failed_allocation_gets_its_size_and_line_and_follows_what_came_before_it(self):
        trace = [action("alloc", 100, 512, line=1), action("oom", None, 1 << 40, line=2)]
        allocation, failure = (entry.record for entry in merge([Entry(OutOfMemory())], trace, {}, ran_out=True))
        self.assertEqual(allocation.address, 100)
        self.assertEqual((failure.requested_bytes, failure.line.site.user), (1 << 40, ("train.py", 2)))
