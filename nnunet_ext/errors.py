"""The error for whatever a user can put right."""


class InputError(ValueError):
    """Bad input. The message names the file or setting, the cause and the remedy."""
