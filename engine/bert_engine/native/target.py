"""What an extension is built for: everything besides the source that decides whether a build can be reused."""

import hashlib
import os
import platform
import re
import shlex
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from bert_engine.support.errors import UserError

OLDEST_ARCHITECTURE = 75
FIRST_WITH_BF16 = 80  # on tensor cores
HOPPER = 90


def _extra_flags() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("BERT_ENGINE_CXXFLAGS", "")))


def _parse_architecture(name: str) -> int:
    """Returns the number in a name such as `sm_90`, `90` or `9.0`."""
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", name.strip().lower())
    if not match or int(match[1] + match[2]) < OLDEST_ARCHITECTURE:
        raise UserError(f"a GPU architecture must be sm_{OLDEST_ARCHITECTURE} or later, as sm_90; got {name!r}")
    return int(match[1] + match[2])


def _emulated() -> int | None:
    name = os.environ.get("BERT_ENGINE_EMULATE")
    return _parse_architecture(name) if name else None


def architecture_of(device: torch.device | int) -> int:
    """Returns the architecture whose kernels a GPU runs, as 90 for sm_90."""
    major, minor = torch.cuda.get_device_capability(device)
    return _emulated() or 10 * major + minor


@dataclass(frozen=True)
class Target:
    architectures: tuple[int, ...]  # compute capabilities, as 90 for sm_90; none for a CPU-only build
    vector_instructions: str = field(default_factory=torch.backends.cpu.get_cpu_capability)
    extra_flags: tuple[str, ...] = field(default_factory=_extra_flags)
    emulated: int | None = field(default_factory=_emulated)  # an older architecture, whose code these GPUs are to run

    @classmethod
    def of_this_machine(cls) -> "Target":
        """A GPU that is too old is left out, so that the CPU still works; using that GPU is then an error."""
        count = torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0
        found = {10 * major + minor for major, minor in map(torch.cuda.get_device_capability, range(count))}
        return cls(tuple(sorted(number for number in found if number >= OLDEST_ARCHITECTURE)))

    @classmethod
    def named(cls, names: Iterable[str]) -> "Target":
        """From names such as `sm_90`, `90` or `9.0`."""
        architectures = set(map(_parse_architecture, names))
        if architectures and not torch.version.cuda:
            raise UserError(f"building for a GPU needs a CUDA build of torch; this is torch {torch.__version__}")
        return cls(tuple(sorted(architectures)))

    @property
    def platform(self) -> str:
        """All but the architectures and the tools."""
        parts = [
            f"torch{torch.__version__}",
            sysconfig.get_config_var("SOABI") or platform.machine(),
            "".join(platform.libc_ver()),
            self.vector_instructions.lower().replace(" ", ""),
        ]
        if torch.version.cuda:
            parts.append(f"cuda{torch.version.cuda}")
        if self.emulated:
            parts.append(f"as{self.emulated}")
        if self.extra_flags:
            parts.append(hashlib.sha256(repr(self.extra_flags).encode()).hexdigest()[:8])
        return "-".join(filter(None, parts))
