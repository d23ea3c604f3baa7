"""The kernels of `SyncBatchNorm` and `LSTM` that torch has for GPUs only."""

import torch

library = torch.library.Library("aten", "IMPL")


def kernel(function):
    library.impl(function.__name__, function, "PrivateUse1")


def total(rows):
    return rows.float().transpose(0, 1).flatten(1).sum(1)


def spread(vector, rows):
    return vector.float().view(-1, *[1] * (rows.dim() - 2))


@kernel
def batch_norm_stats(rows, eps):
    variance, mean = torch.var_mean(rows.float().transpose(0, 1).flatten(1), 1, correction=0)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_gather_stats_with_counts(rows, means, scales, running_mean, running_var, momentum, eps, counts):
    shares = (counts / (count := counts.sum()))[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (scales**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean), momentum)
        running_var.data.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    return mean, (variance + eps).rsqrt()


@kernel
def batch_norm_elemt(rows, weight, bias, mean, scale, eps):
    return ((rows - spread(mean, rows)) * spread(scale * weight, rows) + spread(bias, rows)).to(rows.dtype)


@kernel
def batch_norm_backward_reduce(grad, rows, mean, scale, weight, *_):
    plain, centred = total(grad), total(grad * (rows - spread(mean, rows)))
    return plain, centred, (centred * scale).to(weight), plain.to(weight, copy=True)


@kernel
def batch_norm_backward_elemt(grad, rows, mean, scale, weight, plain, centred, counts):
    count = counts.sum()
    inner = grad - spread(plain / count, rows) - (rows - spread(mean, rows)) * spread(scale**2 * centred / count, rows)
    return (inner * spread(scale * weight, rows)).to(rows.dtype)


def lstm_cell(from_input, from_hidden, cell, *biases):
    enter, forget, new, leave = (from_input + from_hidden + sum(b for b in biases if b is not None)).chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


library.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
