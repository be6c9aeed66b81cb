"""The errors that users see. Each protocol maps them to its own status codes."""


class SpecdecError(Exception):
    """The base of every error whose message is meant for a user."""

    code: str | None = None  # by which OpenAI's clients tell it from others of its kind


class ConfigError(SpecdecError):
    """A config or checkpoint that cannot be served."""


class InvalidRequestError(SpecdecError):
    """A bad field, or a prompt past the context."""


class UploadTimeoutError(InvalidRequestError):
    """A body that stopped arriving."""


class AuthenticationError(SpecdecError):
    """A missing or wrong API key."""


class PermissionDeniedError(SpecdecError):
    """A valid API key, on a route that takes another."""


class UnknownModelError(SpecdecError):
    """A model name that is not served."""


class RequestTooLargeError(SpecdecError):
    """A body past the size limit."""


class QueueFullError(SpecdecError):
    """Too many requests are waiting, or they hold too much memory."""


class UnavailableError(SpecdecError):
    """No server or no verifier can be reached."""


def past_the_context(context_length: int, problem: str) -> InvalidRequestError:
    """In the words that agent frameworks look for before they shorten a conversation."""
    error = InvalidRequestError(f"{problem}; this model's maximum context length is {context_length} tokens")
    error.code = "context_length_exceeded"
    return error
