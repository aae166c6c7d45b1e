"""The time that watching costs, so that it can be left out of the script's own."""

import time


class Overhead:
    """`with overhead:` marks our own work. Kernels that run inside it are the script's, and are handed back."""

    def __init__(self) -> None:
        self.seconds, self.depth, self._since = 0.0, 0, 0.0

    def __enter__(self) -> None:
        self.depth += 1
        if self.depth == 1:
            self._since = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.seconds += time.perf_counter() - self._since

    def hand_back(self, since: float) -> None:
        if self.depth:
            self.seconds -= time.perf_counter() - since

    def script_time(self) -> float:
        return (self._since if self.depth else time.perf_counter()) - self.seconds


overhead = Overhead()
