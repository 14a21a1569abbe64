import math

import pytest
import torch
from sick import fit, network

import samerun


def root(x):
    shifted = x - 1
    rooted = shifted.sqrt()  # here
    return rooted.T.contiguous().T * 2


def log_of_zero(x):
    logs = x.relu().log()  # here
    return logs * x


def naive_softmax(x):
    powers = (x * 80).exp()  # here
    return powers / powers.sum(-1, keepdim=True)


def mask_beside_a_root(x):
    shares = x.masked_fill(torch.arange(16) > 8, -math.inf).softmax(-1)
    return shares + x.sqrt()  # here


def masked_throughout(x):
    scores = x.masked_fill(torch.arange(6)[:, None] == 0, -math.inf)
    shares = scores.softmax(-1)  # here
    return shares * 2


def infinite_slope(x):
    roots = x.relu().add(0).mul(x > 1).sqrt()  # here
    return roots + x


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 0  # here


def detached(x):
    saved = x.tanh()
    cut = saved.detach()  # here
    return cut * 2


def without_grad(x):
    with torch.no_grad():
        doubled = x * 2  # here
    return doubled + 1


def first_line(folder, *arguments, **options):
    symptom = samerun.health(fit(folder(), *arguments, ops="*", **options)).symptoms[0]
    assert symptom.lines[0].file.endswith("test_lines.py")
    return symptom, symptom.lines[0].text


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (root, "computed"),
        (log_of_zero, "computed"),
        (naive_softmax, "overflow"),
        (mask_beside_a_root, "computed"),
        (masked_throughout, "masked"),
        (infinite_slope, "derivative"),
        (Broken.apply, "derivative"),
        (detached, "cut"),
        (without_grad, "cut"),
    ],
)
def test_a_fault_is_led_to_its_line(folder, function, reason):
    symptom, text = first_line(folder, network(function), 1)

    assert (symptom.reason, text[-6:]) == (reason, "# here")


def test_lines_of_the_script(folder):
    def loss(output, step):
        logs = output.log()  # loss
        return logs.mean()

    def data(x, step):
        scaled = x / (x - x)  # data
        return scaled + 1

    assert first_line(folder, network(), 1, loss=loss)[1].endswith("# loss")
    assert first_line(folder, network(), 1, data=data)[1].endswith("# data")


def test_a_spike_is_led_to_the_operation_that_magnifies(folder):
    def magnify(x):
        large = (x + 1) * 50  # here
        return large - 1

    assert first_line(folder, network(magnify, [4]), 5)[1].endswith("# here")


def test_a_run_without_operations_has_no_lines(folder):
    assert samerun.health(fit(folder(), network(root), 1)).symptoms[0].lines == ()
