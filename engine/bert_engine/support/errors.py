"""The error for what a user can mend, and text that is safe to show."""

import re
import sys
from collections.abc import Callable

Report = Callable[[str], None]  # takes each line that the user should see

# Control codes, overrides of the writing direction, and the stand-ins for bytes of a file name that are not text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Returns `text` on one line, with whatever a terminal would obey spelled out as Python does: \\x1b, \\n."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


class UserError(ValueError):
    """A bad config, file or installation. The command line prints its message, without a traceback."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))  # It may quote a file or its name.


def first_line(error: BaseException) -> str:
    """What a message quotes of another library's error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def say(line: str) -> None:
    """Prints a notice to the standard error, so that results have the standard output to themselves."""
    print(printable(line), file=sys.stderr, flush=True)
