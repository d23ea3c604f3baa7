"""The average of a plain loop's weights."""

from tests.support.oracle import Net, between, global_batches, loss_of


def averaged(reference, decays):
    """The reference whose end is the moving average of its last `len(decays)` steps."""
    average = reference.start
    for decay, weights in zip(decays, reference.weights[-len(decays) :], strict=True):
        average = {key: decay * average[key] + (1 - decay) * value for key, value in weights.items()}
    again = reference.again and (lambda **arguments: averaged(reference.again(**arguments), decays))
    return between(reference.start, average, again)


def loss_with(state):
    net = Net()
    net.load_state_dict(state)
    return loss_of(net, global_batches(1)[0]).item()


def net_state(state):
    return {key.removeprefix("net."): value for key, value in state.items()}
