"""DFlash and DFlash 2: drafters that guess a block of tokens in one pass."""

from logitless.dflash.config import DrafterConfig
from logitless.dflash.drafter import Drafter

__all__ = ["Drafter", "DrafterConfig"]
