"""The exceptions for errors that the user can correct."""


class InputError(ValueError):
    """An invalid argument or input file. The message names the value, the cause and the fix."""


class ModelError(InputError):
    """An error of the model rather than of one video. A job stops instead of skipping the video."""
