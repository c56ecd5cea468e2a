"""The only code that knows the internals of transformers and its ecosystem."""

from logitless.integrations import experts as experts  # it adds itself to counter.convert
from logitless.integrations.decoding.decoder import Decoder
from logitless.integrations.patching import can_patch, patch, unpatch
from logitless.integrations.report import Report

__all__ = ["Decoder", "Report", "can_patch", "patch", "unpatch"]
