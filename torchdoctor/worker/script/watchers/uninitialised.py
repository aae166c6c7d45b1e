"""Parameters that nothing has filled by the time that their model first runs."""

from typing import Any

from torchdoctor.worker import channel
from torchdoctor.worker.analyses.uninitialised import Unfilled
from torchdoctor.worker.script.loop import Forward, Loop, Watcher


class Initialisation(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._unfilled = Unfilled(poison=False)
        loop.attach(self._unfilled)

    def forward_done(self, forward: Forward, output: Any) -> None:
        """Not before forward, which may fill them from the first batch."""
        for seen in self._unfilled.mend(forward.model) if forward.use.calls == 1 else ():
            self.loop.values_are_sound = False
            channel.send(seen)
