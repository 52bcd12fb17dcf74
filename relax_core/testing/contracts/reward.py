"""The contract of a reward."""

import math
from collections.abc import Mapping

from relax_core.data.rows import Row
from relax_core.interfaces.reward import Reply
from relax_core.testing.contracts.base import Contract


class RewardContract(Contract):
    """The three settings suit a reward for arithmetic. Set them for any other."""

    kind = "reward"

    row = Row("What is 2 + 2?", label="4")
    good_reply = "It is \\boxed{4}."
    bad_reply = "It is \\boxed{5}."

    def scores(self, *texts: str) -> list[float]:
        self.subject.load()
        self.subject.check(self.row)
        replies = [Reply(self.row, text, list(text.encode()), False, 256, 1) for text in texts]
        calls = [replies] if self.subject.batched else [[reply] for reply in replies]
        scores = [score for call in calls for score in self.subject.score(call)]
        numbers = [score["score"] if isinstance(score, Mapping) else score for score in scores]
        finite = [number for number in numbers if isinstance(number, int | float) and math.isfinite(number)]
        assert len(finite) == len(numbers) == len(texts), f"Each reply needs one finite score, but got {scores}."
        return finite

    def test_the_good_reply_wins_in_either_order(self) -> None:
        good, bad = self.scores(self.good_reply, self.bad_reply)
        assert good > bad
        bad, good = self.scores(self.bad_reply, self.good_reply)
        assert good > bad

    def test_nonsense_is_scored_and_loses(self) -> None:
        # A failure would leave the reply out of training, and so never push the model away from it.
        good, *nonsense = self.scores(self.good_reply, "", "\n\n", "\ufffd}{ \\")
        assert good > max(nonsense)
