"""Decides by the clock whether speculation pays."""

TRIAL_STEPS = 8
FIRST_PAUSE = 16  # steps between trials, for each sequence: a large batch seldom gains
LONGEST_PAUSE = 64  # in first pauses
SMALL_BATCH = 4  # below it, speculation starts out as the better way
MEMORY = 0.95  # how much of a speed's record outlasts one more step


class Pacer:
    """Keeps to the faster way, and tries the other one ever more rarely while that loses."""

    def __init__(self, batch_size: int) -> None:
        self.speculates = self._best = batch_size < SMALL_BATCH
        self._tokens, self._seconds = [0.0, 0.0], [0.0, 0.0]  # without speculation, and with it
        self._first_pause = self._pause = self._left = FIRST_PAUSE * batch_size
        self._has_switched = True

    def note(self, tokens: float, seconds: float) -> None:
        """What a step gave and took, for each of its sequences."""
        way = self.speculates
        if not self._has_switched:  # in its first step, a draft model catches up
            self._tokens[way] = self._tokens[way] * MEMORY + tokens
            self._seconds[way] = self._seconds[way] * MEMORY + seconds
        self._left -= 1
        self._has_switched = False
        if self._left:
            return
        if way == self._best:
            self.speculates, self._left = not way, TRIAL_STEPS
        else:
            plain, speculative = (t / s for t, s in zip(self._tokens, self._seconds, strict=True))
            faster = speculative > plain
            longer = min(2 * self._pause, LONGEST_PAUSE * self._first_pause)
            self._pause = longer if faster == self._best else self._first_pause
            self.speculates = self._best = faster
            self._left = self._pause
        self._has_switched = self.speculates != way
