import unittest
from unittest import mock

from support import STEPS
from sweep_hook import link, steps


class Optimizer:
    pass


class StepCounterTest(unittest.TestCase):
    def setUp(self):
        patcher = mock.patch.object(link, "send")
        self.send = patcher.start()
        self.addCleanup(patcher.stop)
        self.addCleanup(steps._counters_with_updates.clear)
        self.counter = steps.StepCounter("pytorch", "2.0", dict)

    def add_optimizer(self):
        optimizer = Optimizer()
        self.counter.add_optimizer(optimizer)
        return optimizer

    def update(self, optimizer):
        self.counter.backward_passes += 1
        self.counter.count_update(id(optimizer))

    def sent_steps(self):
        return [call.kwargs for call in self.send.call_args_list if call.args == ("step",)]

    def test_the_script_is_ended_after_its_last_step_and_the_first_is_not_timed(self):
        optimizer = self.add_optimizer()
        for _ in range(STEPS - 1):
            self.update(optimizer)
        with mock.patch.object(link, "end_trial") as end_trial:
            self.update(optimizer)
        self.assertEqual([call.args for call in end_trial.call_args_list], [("step",)])
        all_steps = [*self.sent_steps(), end_trial.call_args.kwargs]
        self.assertEqual([step["seconds"] is None for step in all_steps], [True, False, False])

    def test_a_step_waits_for_every_optimizer(self):
        critic, generator = self.add_optimizer(), self.add_optimizer()
        for _ in range(5):
            self.update(critic)
        self.assertEqual(self.sent_steps(), [])
        self.update(generator)
        self.assertEqual([step["backward_passes"] for step in self.sent_steps()], [6])

    def test_an_optimizer_that_is_never_used_is_waited_for_once(self):
        used, _unused = self.add_optimizer(), self.add_optimizer()
        for _ in range(31):
            self.update(used)
        self.assertEqual([step["backward_passes"] for step in self.sent_steps()], [30, 1])

    def test_an_optimizer_that_the_script_dropped_is_not_waited_for(self):
        optimizer = self.add_optimizer()
        self.add_optimizer()
        self.update(optimizer)
        self.assertEqual(len(self.sent_steps()), 1)

    def test_a_skipped_step_does_not_add_to_the_next(self):
        optimizer = self.add_optimizer()
        self.counter.backward_passes += 4
        self.counter.restart_step()
        self.update(optimizer)
        self.assertEqual([step["backward_passes"] for step in self.sent_steps()], [1])
