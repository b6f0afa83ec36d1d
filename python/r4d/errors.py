"""The exceptions, one for each status that an application may want to tell apart."""


class Error(RuntimeError):
    """Any failure in r4d. The message names the cause."""


class Unsupported(Error):
    """r4d cannot serve this. Nothing was launched: fall back."""


class InvalidArgument(Error, ValueError):
    """The call is wrong. Nothing was launched."""


class Timeout(Error):
    """A wait for a peer reached its deadline."""


class PeerFailed(Error):
    """A peer failed, left or gave up."""


class Mismatch(Error):
    """The ranks disagree on a call or a setting."""


class Aborted(Error):
    """This rank's application asked to stop."""


class OutOfMemory(Error):
    """Device or host memory ran out."""
