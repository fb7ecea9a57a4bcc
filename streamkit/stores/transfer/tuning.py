"""How many connections to use: twice as many while that pays, and half as many when the server objects."""

from typing import NamedTuple

FIRST_LIMIT = 32
_WORTHWHILE = 1.2  # the least gain in throughput for which twice the connections are kept
_COMPARABLE = 4  # times; rounds of smaller or larger requests say nothing about each other
_SHORTEST_REST, _ROUNDS_OF_REST = 2.0, 10  # seconds, and requests' durations, before the next trial
_REST_AFTER_REFUSAL = 1.0  # seconds


class Round(NamedTuple):
    """The means of some requests that were all made under one limit."""

    size: float
    seconds: float
    connections: float  # in use on the whole machine

    @property
    def throughput(self) -> float:
        return self.connections * self.size / self.seconds


class Tuning(NamedTuple):
    """A limit on connections, and what led to it. Times are those of `time.monotonic`."""

    limit: int = FIRST_LIMIT
    #: The limit to go back to, while this one is on trial.
    fallback: int = 0
    refused: bool = False
    decided_at: float = 0.0
    next_trial_at: float = 0.0
    #: Of the last round.
    throughput: float = 0.0
    size: float = 0.0

    def after(self, last: Round, wanted: int, cap: int, now: float) -> "Tuning":
        """The next tuning, if the machine could use `wanted` connections and may use `cap`."""
        tuning = Tuning(self.limit, 0, self.refused, now, self.next_trial_at, last.throughput, last.size)
        if self.fallback and not self.size / _COMPARABLE <= last.size <= self.size * _COMPARABLE:
            return tuning._replace(limit=self.fallback)
        if self.fallback and last.throughput < self.throughput * self._gain_needed:
            rest = max(_SHORTEST_REST, _ROUNDS_OF_REST * last.seconds)
            return tuning._replace(limit=self.fallback, refused=False, next_trial_at=now + rest)
        if self.limit < min(wanted, cap) and now >= self.next_trial_at:
            refused = self.refused and not self.fallback
            return tuning._replace(limit=min(2 * self.limit, cap), fallback=self.limit, refused=refused)
        return tuning

    @property
    def _gain_needed(self) -> float:
        return 1 + (_WORTHWHILE - 1) * (self.limit / self.fallback - 1)

    def after_refusal(self, cap: int, now: float) -> "Tuning":
        """The tuning after a 429, a 503 or a timeout."""
        limit = max(min(self.limit, cap) // 2, 1)
        return Tuning(limit, 0, True, now, now + _REST_AFTER_REFUSAL, self.throughput, self.size)
