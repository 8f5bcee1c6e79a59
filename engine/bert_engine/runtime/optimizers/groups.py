"""Gives each parameter its rule, rate and weight decay, from the config's groups and `layer_decay`."""

import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from bert_engine.runtime.config import GroupConfig, OptimizerConfig
from bert_engine.runtime.optimizers.roles import Role, find_roles
from bert_engine.runtime.optimizers.rule import Treatment
from bert_engine.support.errors import UserError

_NO_GROUP = GroupConfig(match="*")


def assign(module: nn.Module, config: OptimizerConfig, check: bool) -> dict[int, Treatment]:
    """Returns them by the id of the parameter. `check` refuses a setting that would have no effect."""
    roles = find_roles(module)
    matrices = {id(p) for p in module.parameters() if p.dim() == 2 and p.numel() and roles[id(p)].decays}
    if check:
        _check_effect(module, config, roles, matrices)
    # A group that asks for Muon and has no hidden matrix can only mean the matrices that it does have.
    insisting = [
        group
        for group in config.groups
        if group.name == "muon" and not any(role.hidden and _fits(group, role) for role in roles.values())
    ]
    treatments = {}
    for key, role in roles.items():
        group = next((group for group in config.groups if _fits(group, role)), _NO_GROUP)
        rule: str = group.name or config.name
        if rule == "muon" and not (role.hidden or (key in matrices and group in insisting)):
            rule = "adamw"
        rate = (config.lr if group.lr is None else group.lr) * group.lr_factor * config.layer_decay ** (role.depth or 0)
        decay = config.weight_decay if group.weight_decay is None else group.weight_decay
        treatments[key] = Treatment(rule, rate, decay if role.decays else 0, role.hidden, role.blocks)
    return treatments


def _fits(group: GroupConfig, role: Role) -> bool:
    return any(fnmatchcase(name, group.match) for name in role.names)


def _check_effect(module: nn.Module, config: OptimizerConfig, roles: Mapping[int, Role], matrices: set[int]) -> None:
    taken: set[int] = set()
    for group in config.groups:
        matched = {key for key, role in roles.items() if _fits(group, role)}
        if not matched:
            raise UserError(
                f"optimizer.groups: {group.match!r} matches no parameter. It must match a whole name, and * stands for "
                f"any text; the names are like {', '.join(_examples(group, roles))}"
            )
        if group.name == "muon" and not matched & matrices:
            raise UserError(f"optimizer.groups: muon updates matrices, and {group.match!r} matches none")
        if matched <= taken:
            warnings.warn(
                f"optimizer.groups: {group.match!r} has no effect, since a parameter takes the first group that fits, "
                "and earlier ones fit all of its parameters. Move it up",
                stacklevel=2,
            )
        taken |= matched
    if config.layer_decay != 1 and all(role.depth is None for role in roles.values()):
        raise UserError(
            f"optimizer.layer_decay needs layers in an nn.ModuleList or nn.Sequential; {type(module).__name__} has "
            "none. Give its parts their rates in optimizer.groups"
        )


def _examples(group: GroupConfig, roles: Mapping[int, Role]) -> list[str]:
    """Names that have the glob's text in them, or else some from all over the model."""
    names = [name for role in roles.values() for name in role.names]
    near = [name for name in names if fnmatchcase(name.lower(), f"*{group.match.lower()}*")]
    return near[:3] or list(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
