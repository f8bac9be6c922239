"""The static label that ties an array's layout to the kernels that read it."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Literal


@dataclass(frozen=True)
class Backend:
    name: Literal["reference", "cpu", "gpu", "tpu"]
    target: str = ""
    """The instruction set or chip, such as `avx2`, `sm90` or `TPU v5 lite`."""
    interpret: bool = False
    """Run Pallas kernels in their interpreter, which needs no accelerator."""

    def module(self, operation: Literal["linear", "attention", "ranking"]) -> ModuleType:
        """Imported on demand, so that no platform pays for another's compiler."""
        return importlib.import_module(f"jaxgen_kernels.{operation}.{self.name}")

    def __str__(self) -> str:
        return f"{self.name} ({self.target})" if self.target else self.name


REFERENCE = Backend("reference")
