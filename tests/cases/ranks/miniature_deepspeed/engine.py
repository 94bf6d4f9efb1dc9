"""An engine that, as ZeRO does, collects gradients by hooks and gives PyTorch's optimizer a flat partition."""

import torch


class ZeroOptimizer:
    def __init__(self, parameters):
        self.partition = torch.zeros(1024, device="cuda", requires_grad=True)
        self.optimizer = torch.optim.AdamW([self.partition])
        self.bucket = []
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(self.collect)

    def collect(self, parameter):
        self.bucket.append(parameter.grad)
        parameter.grad = None

    def step(self):
        print("real update")
        assert self.partition.grad is None
        self.partition.grad = self.bucket.pop().flatten()[:1024]
        self.optimizer.step()
        self.partition.grad, self.bucket = None, []


class DeepSpeedEngine(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module
        self.optimizer = ZeroOptimizer(module.parameters())
        self.basic_optimizer = self.optimizer.optimizer
        self.steps = []

    def forward(self, inputs):
        return self.module(inputs)

    def backward(self, loss):
        loss.backward()
        assert self.optimizer.bucket

    def step(self):
        self._take_model_step()

    def _take_model_step(self):
        self.optimizer.step()
        self.steps.append(None)
