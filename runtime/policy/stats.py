"""Each drafter's statistics, and the bandit that suspends one whose tokens do not pay for its time.

A round's reward is the tokens owed to the drafter, less its seconds and its rows at the going price in tokens a
second. It runs while an upper confidence bound on that is positive. Evidence fades, so it is retried.
"""

import math
from dataclasses import dataclass

from foretree.runtime.policy import constants


@dataclass
class DrafterStats:
    top1_accuracy: float = constants.HOPED_ACCURACY
    guesses: int = 0  # that have been judged since the last request began
    step_seconds: float = 0.0  # for one call, if it cannot say so itself
    policy_seconds: float = 0.0  # of the policy's own, in a round in which it proposes something
    spent: float = 0.0  # seconds, in this round
    asked: bool = False  # in this round
    rounds: float = 0.0  # that the next two are the mean of
    reward: float = 0.0
    squared_reward: float = 0.0
    earning: float = constants.HOPED_EARNING  # its recent reward, counting the rounds that it sat out

    @property
    def reward_bound(self) -> float:
        """The most that its mean reward may plausibly be."""
        if not self.rounds:
            return math.inf
        error = math.sqrt(max(0.0, self.squared_reward - self.reward**2) / self.rounds)
        return self.reward + constants.CONFIDENCE * error + constants.WINDFALL / self.rounds

    def judge(self, right: bool) -> None:
        self.guesses += 1
        rate = max(constants.LEAST_ACCURACY_RATE, 1 / (self.guesses + constants.HOPE_GUESSES))
        self.top1_accuracy += rate * (right - self.top1_accuracy)

    def end_round(self, reward: float) -> None:
        self.earning += constants.EARNING_RATE * (reward - self.earning)
        if self.asked or self.spent:
            self.rounds = self.rounds * constants.REWARD_MEMORY + 1
            self.reward += (reward - self.reward) / self.rounds
            self.squared_reward += (reward * reward - self.squared_reward) / self.rounds
        else:
            self.rounds = max(constants.LEAST_ROUNDS, self.rounds * constants.IDLE_REWARD_MEMORY)
        if not self.asked:  # it slowly regains the benefit of the doubt
            self.top1_accuracy += constants.IDLE_HOPE_RATE * (constants.HOPED_ACCURACY - self.top1_accuracy)
            self.step_seconds *= constants.IDLE_STEP_SECONDS_MEMORY

    def start_request(self) -> None:
        """Another text may suit it better."""
        self.rounds = max(constants.LEAST_ROUNDS, self.rounds * constants.NEW_REQUEST_REWARD_MEMORY)
        self.guesses = 0
        self.top1_accuracy += constants.NEW_REQUEST_HOPE_RATE * max(0.0, constants.HOPED_ACCURACY - self.top1_accuracy)
