"""What a patched model keeps from one `generate` call to the next."""

from threading import RLock
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logitless.decode.engine import Engine
    from logitless.integrations.decoding.plan import Plan
    from logitless.integrations.decoding.twin import Fingerprint


class Kept:
    """At most one idle engine. Calls that overlap each get their own. Copies and pickles start empty."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.fingerprint: Fingerprint | None = None
        self.autocast: object = None  # the dtype that the plan was made under
        self.plan: Plan | str | None = None  # a string says why there is none
        self._engine: Engine | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()

    def borrow(self, plan: "Plan", batch: int) -> "Engine | None":
        with self.lock:
            engine, self._engine = self._engine, None
            return engine if engine is not None and plan is self.plan and engine.batch == batch else None

    def keep(self, plan: "Plan", engine: "Engine") -> None:
        with self.lock:
            if plan is self.plan:
                self._engine = engine

    def release(self) -> None:
        """Free the static cache, the packed head and the graphs."""
        self._engine = None

    def forget(self) -> None:
        """Let go of the model's tensors too."""
        with self.lock:
            self.fingerprint = self.plan = self._engine = None
