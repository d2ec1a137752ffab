"""The two ways in which the emulated device objects."""

from enum import IntEnum

# The exit status after a kernel's fault.
FAULT_STATUS = 70


class Status(IntEnum):
    """The values of `CUresult`."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    INVALID_PTX = 218
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801


class DriverError(Exception):
    """A call that NVIDIA's driver would refuse too. The program may recover."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class KernelFault(Exception):
    """A kernel did what is undefined, or what the emulator does not know. The whole command fails."""

    def __init__(self, reason: str, lane: tuple[int, int] | None = None) -> None:
        super().__init__(reason)
        # The guilty thread, and its block's place in the batch.
        self.lane = lane
