class UserError(Exception):
    """A mistake of the user's. The command line prints its message as one line, with no traceback."""
