"""The exception type that is shown to users without a traceback."""


class Sim2RealError(Exception):
    """An error that the user can correct. The message names the cause and the next step."""
