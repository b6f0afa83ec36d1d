"""r4d for PyTorch applications, with `torch.distributed` as the fallback."""

from .collectives import Collectives

__all__ = ["Collectives"]
