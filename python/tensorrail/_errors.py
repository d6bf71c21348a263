# SPDX-License-Identifier: Apache-2.0
"""One exception for each status of the C API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._core import Tensor

# Control characters, Unicode's own line breaks, and the controls that reorder the rest of a line.
_STEERING = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _STEERING}


def one_line(text: str) -> str:
    """Escapes whatever in a peer's text could forge a log line or steer a terminal."""
    return text if text.isprintable() else text.translate(_ESCAPES)


def unescaped(error: Error) -> str:
    """The message as it was raised, unless a subclass words it itself."""
    return Exception.__str__(error) if type(error).__str__ is Error.__str__ else str(error)


class Error(Exception):
    """The base of Tensorrail's errors. The message gives the cause and the cure."""

    remote_touched: bool = False
    """The op failed, but the peer's memory may have changed, or its handler may have run."""
    partial: Sequence[Tensor | None] = ()
    """Of a failed receive: for each key, the tensor if it arrived all the same, or else None."""

    def __str__(self) -> str:
        """One printable line, since it may quote a peer. `args[0]` has the text as it came."""
        return one_line(super().__str__())

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle leaves out `partial`, whose memory belongs to this process."""
        state = {name: value for name, value in vars(self).items() if name != "partial"}
        return type(self), self.args, state


class PendingError(Error, TimeoutError):
    """A wait ended before the op did. The op carries on, and still has its memory."""


class InvalidError(Error, ValueError):
    """A bad argument, setting, address, ticket or tensor."""


class OutOfMemoryError(Error, MemoryError):
    """The host or the GPU is out of memory."""


class LimitError(Error):
    """A limit of the library or the system, which the message names."""


class UnsupportedError(Error):
    """The rail or device is absent, or cannot do this."""


class DeviceError(Error):
    """A system call, NIC or GPU failed."""


class StoppedError(Error):
    """The node has closed, or the server is draining."""


class ConnectError(Error, ConnectionError):
    """The address, or every shared rail, is out of reach."""


class AuthError(Error):
    """The token or secret is wrong."""


class ProtocolError(Error):
    """The other end speaks another protocol or version."""


class PeerLostError(Error, ConnectionError):
    """The peer closed, died or fell silent."""


class DeadlineError(Error, TimeoutError):
    """The op passed its deadline and has ended, or nothing came in time."""


class CancelledError(Error):
    """The op was cancelled, here or by the peer."""


class RevokedError(Error):
    """The grant has ended."""


class StaleError(Error):
    """The ticket is from another node, or from before a restart."""


class RangeError(InvalidError):
    """A block lies outside its region or grant."""


class AccessError(Error):
    """The grant, region or tensor does not allow this."""


class TooBigError(Error):
    """The message or tensor is larger than its destination, and stays for the next receive."""


class FaultError(Error):
    """Registered memory is no longer mapped."""


class ForkedError(Error):
    """The object belongs to the process that this one was forked from."""


class ChecksumError(Error):
    """The bytes that arrived differ from those at the source."""


class AbortedError(Error):
    """The step was aborted, or has ended."""


class OverloadedError(Error):
    """The other end is at one of its limits; try again later."""


class NoMethodError(Error):
    """The server has no such method."""


class RemoteError(Error):
    """The handler failed the call. A handler may raise one itself, to choose the text and code."""

    code: int = 0

    def __init__(self, message: str = "", code: int = 0) -> None:
        super().__init__(message)
        self.code = code


# In the order of enum trl_status.
_BY_STATUS: dict[int, type[Error]] = {
    -1: PendingError,
    -2: InvalidError,
    -3: OutOfMemoryError,
    -4: LimitError,
    -5: UnsupportedError,
    -6: DeviceError,
    -7: StoppedError,
    -8: ConnectError,
    -9: AuthError,
    -10: ProtocolError,
    -11: PeerLostError,
    -12: DeadlineError,
    -13: CancelledError,
    -14: RevokedError,
    -15: StaleError,
    -16: RangeError,
    -17: AccessError,
    -18: TooBigError,
    -19: FaultError,
    -20: ForkedError,
    -21: ChecksumError,
    -22: AbortedError,
    -23: OverloadedError,
    -24: NoMethodError,
    -25: RemoteError,
}


def for_status(
    status: int,
    message: str,
    remote_touched: bool = False,
    code: int = 0,
    partial: Sequence[Tensor | None] = (),
) -> Error:
    kind = _BY_STATUS.get(status, Error)
    error = RemoteError(message, code) if kind is RemoteError else kind(message)
    error.remote_touched = remote_touched
    error.partial = partial
    return error
