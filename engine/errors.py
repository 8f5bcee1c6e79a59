"""The error for what a user can mend."""


class UserError(ValueError):
    """A bad config, file or installation. The command line prints its message, without a traceback."""
