"""What a patched model keeps from one `generate` call to the next."""

from threading import RLock
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitless.decode.engine import Engine
    from logitless.dflash.drafter import Drafter
    from logitless.dflash.speculation import Drafting
    from logitless.integrations.decoding.plan import Plan
    from logitless.integrations.decoding.twin import Fingerprint


class Kept:
    """At most one idle engine. Calls that overlap each get their own. Copies keep only the drafter."""

    def __init__(self, drafter: "Drafter | None" = None) -> None:
        self.drafter = drafter  # as it was given
        self.drafting: Drafting | None = None  # its copy beside the model
        self.lock = RLock()
        self.fingerprint: Fingerprint | None = None
        self.autocast: object = None  # the dtype that the plan was made under
        self.plan: Plan | str | None = None  # a string says why there is none
        self._engine: Engine | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, (self.drafter,)

    def borrow(self, plan: "Plan") -> "Engine | None":
        with self.lock:
            engine, self._engine = self._engine, None
            return engine if plan is self.plan else None

    def keep(self, plan: "Plan", engine: "Engine") -> None:
        with self.lock:
            if plan is self.plan:
                self._engine = engine

    def release(self) -> None:
        """Free the static cache, the packed head, the drafter's copy and the graphs."""
        self._engine = self.drafting = None

    def forget(self) -> None:
        """Let go of the model's tensors too."""
        with self.lock:
            self.fingerprint = self.plan = self._engine = self.drafting = None
