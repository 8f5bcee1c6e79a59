"""Ways in which a user changes a module's square `weight` after `initialize`."""

from torch import nn


def doubled(model):
    return {name: 2 * tensor for name, tensor in model.state_dict().items()}


TRACEABLE_EDITS = {
    "in place": lambda model, weight: nn.init.normal_(weight),
    "load_state_dict": lambda model, weight: model.load_state_dict(doubled(model)),
    "assign=True": lambda model, weight: model.load_state_dict(doubled(model), assign=True),
    "new data": lambda model, weight: setattr(weight, "data", weight.data * 2),
    "transposed data": lambda model, weight: setattr(weight, "data", weight.data.T),
    "cast": lambda model, weight: model.half(),
}
UNTRACEABLE_EDITS = {"one element of data": lambda model, weight: weight.data[3, 5].fill_(50)}
