"""The user-facing exception type."""


class InputError(Exception):
    """Invalid input that the user can fix. The message is one line with the file, the location and the fix.

    The message never includes patient data.
    """


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)
