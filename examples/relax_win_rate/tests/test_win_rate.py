from relax_core.testing.contracts import EstimatorContract


class TestWinRate(EstimatorContract):
    component = "win_rate"

    def in_one_group(self, *rewards):
        outcomes = self.outcomes(list(rewards), groups=[0] * len(rewards), lengths=[1] * len(rewards))
        return self.subject.estimate(outcomes).advantages.tolist()

    def test_only_the_order_counts(self):
        assert self.in_one_group(0, 1, 1000) == [-1, 0, 1]

    def test_close_rewards_draw(self):
        self.options = {"margin": 0.1}
        assert self.in_one_group(0, 0.05, 1) == [-0.5, -0.5, 1]
