"""The limit of every wait, in minutes."""

from __future__ import annotations

import math
import time

QUERY = 2  # One call that only reads
CHANGE = 10  # One call that creates or deletes the slice
SSH = 2  # One command on the workers. gcloud alone would try for 37 minutes.
COPY = 5
INSTALL = 20
STEP = 25  # No further try of one step begins after this.
SAVE = 5  # For the trainer, once it is asked to stop
SETTLE = 3  # A preemption can show as a crashed trainer some time before the API reports it.
UNREACHABLE = 5
DELETE = 30  # Google refuses to delete a slice while it is provisioning or suspending.
API_OUTAGE = 720  # Long enough to log in again the next morning


class Wait:
    """Over after `minutes`, or after `checks` if that is sooner."""

    def __init__(self, minutes: float, checks: float = math.inf) -> None:
        self.minutes, self._checks, self._done = minutes, checks, 0
        self._deadline = time.monotonic() + 60 * minutes

    def is_over(self) -> bool:
        """Counts a check. The first never ends the wait."""
        self._done += 1
        return self._done >= self._checks or (self._done > 1 and time.monotonic() > self._deadline)
