"""What every kernel generator provides."""

from abc import ABC, abstractmethod
from typing import ClassVar

from opkiln.dialects.stablehlo.sizes import Size


class Kernel(ABC):
    """Subclasses are frozen dataclasses, and equal kernels share their code. The work is a row of items.

    A field may be an open size, which the kernel then works out at run time.
    """

    name: ClassVar[str]
    # Whether it writes its result as [pixel, channel], so that an epilogue can be fused.
    fuses: ClassVar[bool] = True

    @property
    @abstractmethod
    def cycles(self) -> float:
        """About how long it takes. Open sizes must be given values first, by `samples.specialised`."""

    @property
    @abstractmethod
    def items(self) -> Size: ...
