import random
import unittest

import support  # noqa: F401
from sweep_hook.observer import Event
from sweep_hook.torch.history import History
from sweep_hook.torch.module_names import ModuleNames
from sweep_hook.torch.replay import Replay
from sweep_hook.torch.sites import Site
from sweep_hook.torch.timeline import (
    BackwardNode,
    Entry,
    LineMark,
    MemoryChange,
    ModuleMark,
    NodeCreated,
    Op,
    OutOfMemory,
    PhaseEvent,
    RolesMark,
    TensorInfo,
    TensorRole,
)

LAYER, WEIGHT = (1, "Linear"), (2, "Parameter")


class Run:
    """Replays a timeline on the CPU, with the totals that the allocator would give."""

    def __init__(self):
        self.replay = Replay()
        self.sizes = {}

    def add(self, record, op=None, node=None):
        self.replay.apply(Entry(record, op, node))

    def line(self, number, library=None):
        self.add(LineMark(Site(("train.py", number), library)))

    def allocate(self, address, size, op=None, node=None):
        self.sizes[address] = size
        self.add(MemoryChange(address, size, "cpu", sum(self.sizes.values()), 0), op, node)

    def free(self, address, op=None):
        size = self.sizes.pop(address)
        self.add(MemoryChange(address, -size, "cpu", sum(self.sizes.values()), 0), op)

    def history(self):
        names = ModuleNames()
        names.names = {LAYER: "body.0", WEIGHT: "body.0"}
        history = History(self.replay, names)
        events = [{**event["event"], "library_line": event["library_line"]} for event in history.events()]
        return {"events": events, "readings": history.readings()}

    def blocks(self):
        return [event["made"] for event in self.history()["events"] if "made" in event]


def summary(block):
    return block["kind"], block["module"], block["site"] and block["site"]["line"]


def live_sizes(history):
    """After each event, the sizes of the blocks that are alive, by their ids."""
    sizes = {}
    for event in history["events"]:
        if "made" in event:
            sizes[event["made"]["id"]] = event["made"]["bytes"]
        elif "freed" in event:
            del sizes[event["freed"]["id"]]
        yield dict(sizes)


def live_bytes(history):
    return sum(list(live_sizes(history))[-1].values())


def blocks_at_the_peak(history):
    return max(live_sizes(history), key=lambda sizes: sum(sizes.values()))


class ReplayTest(unittest.TestCase):
    def test_a_gradient_gets_the_line_and_module_of_its_forward_op(self):
        run, linear = Run(), Op("aten::linear", is_tracked=True)
        run.add(PhaseEvent(Event.FORWARD_START, 1))
        run.line(12)
        run.add(ModuleMark(LAYER))
        run.add(NodeCreated((1, 5)), linear)
        run.allocate(100, 8, linear)
        run.add(ModuleMark(None))
        run.line(20)
        run.add(PhaseEvent(Event.BACKWARD_START, 1, Site(("train.py", 20))))
        run.allocate(200, 8, Op("aten::mm"), BackwardNode((1, 5)))
        run.allocate(300, 8, Op("aten::mm"), BackwardNode((1, 99)))
        self.assertEqual(
            [summary(block) for block in run.blocks()],
            [("activation", "body.0", 12), ("gradient", "body.0", 12), ("gradient", None, 20)],
        )

    def test_a_block_that_lives_inside_one_op_is_scratch(self):
        run, convolution = Run(), Op("aten::conv2d")
        run.allocate(100, 8, convolution)
        run.allocate(200, 8, convolution)
        run.free(100, convolution)
        run.free(200, Op("aten::relu"))
        self.assertEqual([block["kind"] for block in run.blocks()], ["scratch", "other"])

    def test_a_role_gives_a_block_its_module_and_shape_unless_the_block_is_a_bucket(self):
        run = Run()
        run.allocate(100, 12)
        run.allocate(200, 999)
        tensors = [TensorInfo(address, 12, [2, 3], "torch.bfloat16") for address in (100, 200)]
        run.add(RolesMark([TensorRole(tensor, "gradient", WEIGHT) for tensor in tensors]))
        self.assertEqual(
            [(block["kind"], block["module"], block["shape"], block["dtype"]) for block in run.blocks()],
            [("gradient", "body.0", [2, 3], "bf16"), ("gradient", None, None, None)],
        )

    def test_the_history_ends_where_memory_ran_out(self):
        run, failure = Run(), OutOfMemory(1 << 40)
        run.line(7)
        run.allocate(100, 8)
        run.replay.run_out(failure, Entry(failure))
        run.free(100)
        history = run.history()
        failed = history["events"][-1]["out_of_memory"]
        self.assertEqual((failed["asked"]["bytes"], failed["asked"]["site"]["line"]), (1 << 40, 7))
        self.assertEqual((failed["held_bytes"], live_bytes(history)), (8, 8))
        self.assertIsNone(history["readings"][-1]["held_bytes"])

    def test_the_blocks_add_up_to_the_allocators_total_whatever_other_threads_allocate(self):
        for seed in range(50):
            choices, run = random.Random(seed), Run()
            own = []
            for address in range(1, 40):
                if choices.random() < 0.3:
                    run.sizes[-1] = choices.randrange(1000)  # Another thread's, which the profiler does not see.
                if own and choices.random() < 0.4:
                    run.free(own.pop(choices.randrange(len(own))))
                else:
                    run.allocate(address, choices.randrange(1, 1000))
                    own.append(address)
            history = run.history()
            self.assertEqual(live_bytes(history), sum(run.sizes.values()), f"seed {seed}")
            self.assertEqual(history["readings"][-1]["held_bytes"], sum(run.sizes.values()), f"seed {seed}")

    def test_a_gradient_gets_the_library_line_of_its_forward_op_and_not_that_of_backward(self):
        run, linear, caller = Run(), Op("aten::linear", is_tracked=True), ("trainer.py", 900)
        run.line(7, library=("gpt.py", 31))
        run.add(NodeCreated((1, 5)), linear)
        run.line(7, library=caller)
        run.add(PhaseEvent(Event.BACKWARD_START, 1, Site(("train.py", 7), caller)))
        run.allocate(100, 8, Op("aten::mm"), BackwardNode((1, 5)))
        self.assertEqual(run.history()["events"][-1]["library_line"], "gpt.py:31")

    def test_what_an_op_outside_any_module_makes_goes_with_its_argument_of_that_size(self):
        run, square_roots = Run(), Op("aten::_foreach_sqrt")
        run.allocate(100, 12)
        run.allocate(200, 40)
        state, other = TensorInfo(100, 12, [3], "torch.float32"), TensorInfo(200, 40, [10], "torch.float32")
        run.add(
            RolesMark([TensorRole(state, "optimizer_state", WEIGHT), TensorRole(other, "optimizer_state", (3, ""))])
        )
        run.add(other, square_roots)
        run.add(state, square_roots)
        run.allocate(300, 40, square_roots)
        run.allocate(400, 12, square_roots)
        run.allocate(500, 12, Op("aten::zeros"))
        self.assertEqual([block["module"] for block in run.blocks()[2:]], [None, "body.0", None])

    def test_a_run_that_passed_its_cap_ends_at_its_peak(self):
        run = Run()
        run.allocate(100, 8)
        run.allocate(200, 16)
        run.free(200)
        run.add(PhaseEvent(Event.FORWARD_START, 1))
        run.replay.run_out_at_peak()
        history = run.history()
        self.assertEqual((history["events"][-1]["out_of_memory"]["held_bytes"], live_bytes(history)), (24, 24))
        self.assertEqual(history["readings"], [{"peak_bytes": 24, "held_bytes": None, "reserved_bytes": None}])

    def test_a_long_run_keeps_few_events_but_the_same_peak_and_readings(self):
        for seed in range(20):
            whole, bounded = Run(), Run()
            bounded.replay.ledger.max_events = 60
            for run in (whole, bounded):
                choices = random.Random(seed)
                for address in range(1, 600):
                    if address % 100 == 0:
                        run.add(PhaseEvent(Event.FORWARD_START, address // 100))
                    if len(run.sizes) > choices.randrange(8):
                        run.free(choices.choice(list(run.sizes)))
                    else:
                        run.allocate(address, choices.randrange(1, 1 << 30))
            self.assertLess(len(bounded.history()["events"]), 100)
            self.assertEqual(len(bounded.blocks()) + bounded.replay.ledger.dropped_blocks, len(whole.blocks()))
            self.assertEqual(bounded.history()["readings"], whole.history()["readings"])
            self.assertEqual(blocks_at_the_peak(bounded.history()), blocks_at_the_peak(whole.history()))
