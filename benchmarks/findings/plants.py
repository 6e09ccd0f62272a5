"""Ways to break a job. Each returns a function of the job, which runs with gradients off."""

import torch
from torch import nn


def scale(name, factor):
    return lambda job: job.model.get_parameter(name).mul_(factor)


def scale_all(kind, factor):
    def plant(job):
        for module in job.model.modules():
            if isinstance(module, kind):
                module.weight.mul_(factor)

    return plant


def sink(name, share, by=20.0):
    """Push a share of a bias far below zero."""

    def plant(job):
        bias = job.model.get_parameter(name)
        bias[: round(share * len(bias))] -= by

    return plant


def poke(name, value):
    return lambda job: job.model.get_parameter(name).view(-1)[3].fill_(value)


def on_output(name, function):
    """As code after the layer would: it changes what the next layer gets, and not what the layer gave."""

    def plant(job):
        job.model.get_submodule(name).register_forward_hook(lambda module, inputs, output: function(output))

    return plant


def on_input(name, function):
    """As functional code before the layer would."""

    def plant(job):
        job.model.get_submodule(name).register_forward_pre_hook(lambda module, inputs: function(*inputs))

    return plant


def on_gradient(name, function):
    def hook(module, inputs, output):
        output.register_hook(function)

    return lambda job: job.model.get_submodule(name).register_forward_hook(hook, prepend=True)


def times(factor):
    return lambda tensor: tensor * factor


def custom(function):
    return lambda job: setattr(job.model.custom, "function", function)


def backward_times(factor):
    """The identity, with a wrong backward."""
    return lambda x: x.detach() + factor * (x - x.detach())


def root_at_zero(x):
    """Finite forward, NaN backward."""
    return x + (x - x).sqrt()


def data(function, once=False):
    def plant(job):
        clean = job.batch

        def batch():
            job.batch = clean if once else batch
            inputs, targets = clean()
            return function(inputs.clone()), targets

        job.batch = batch

    return plant


def one_pixel(value):
    return lambda inputs: inputs.index_put((torch.tensor(0), torch.tensor(5)), torch.tensor(value))


def loss_times(factor, once=False):
    def plant(job):
        plain = job.loss

        def loss(*arguments):
            job.loss = plain if once else loss
            return factor * plain(*arguments)

        job.loss = loss

    return plant


def rate(layer, value):
    """Give one layer a learning rate of its own."""

    def plant(job):
        drop(layer)(job)
        job.optimizer.add_param_group({"params": list(job.model.get_submodule(layer).parameters()), "lr": value})

    return plant


def all_rates(value):
    return lambda job: job.optimizer.param_groups[0].update(lr=value)


def drop(layer):
    """Take a layer out of the optimizer."""

    def plant(job):
        own, group = set(job.model.get_submodule(layer).parameters()), job.optimizer.param_groups[0]
        group["params"] = [parameter for parameter in group["params"] if parameter not in own]

    return plant


def new_head(job):
    job.model.head = nn.Linear(job.model.head.in_features, job.model.head.out_features)
