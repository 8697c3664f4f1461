"""Each drafter's record, and the bandit that benches one whose tokens do not pay for its time.

A round's reward is the tokens owed to the drafter, less its seconds and its rows at the going price in
tokens a second. It plays while an upper confidence bound on that is positive. Evidence fades, so it is retried.
"""

import math
from dataclasses import dataclass

HOPED_SKILL, HOPE_GUESSES = 0.65, 4  # a newcomer's, and how many guesses that hope counts for
CONFIDENCE = 2.0  # standard errors
WINDFALL = 1.5  # tokens: gains come rarely and whole, so one may just not have come yet


@dataclass
class Record:
    skill: float = HOPED_SKILL  # how often its first guess is right
    guesses: int = 0  # that have been judged since the last request began
    step: float = 0.0  # seconds for one call, if it cannot say so itself
    upkeep: float = 0.0  # seconds of the policy's own, in a round in which it speaks
    spent: float = 0.0  # seconds, in this round
    asked: bool = False  # in this round
    rounds: float = 0.0  # that the next two are the mean of
    reward: float = 0.0
    square: float = 0.0

    @property
    def benched(self) -> bool:
        if self.reward >= 0:
            return False
        variance = max(0.0, self.square - self.reward**2)
        return self.reward + CONFIDENCE * math.sqrt(variance / self.rounds) + WINDFALL / self.rounds < 0

    def judge(self, right: bool) -> None:
        self.guesses += 1
        self.skill += max(0.03, 1 / (self.guesses + HOPE_GUESSES)) * (right - self.skill)

    def end_round(self, reward: float) -> None:
        if self.asked or self.spent:
            self.rounds = self.rounds * 0.993 + 1
            self.reward += (reward - self.reward) / self.rounds
            self.square += (reward * reward - self.square) / self.rounds
        else:
            self.rounds = max(0.1, self.rounds * 0.997)
        if not self.asked:  # it slowly regains the benefit of the doubt
            self.skill += 0.003 * (HOPED_SKILL - self.skill)
            self.step *= 0.99

    def start_request(self) -> None:
        """Another text may suit it better."""
        self.rounds = max(0.1, self.rounds * 0.8)
        self.guesses = 0
        self.skill += 0.5 * max(0.0, HOPED_SKILL - self.skill)
