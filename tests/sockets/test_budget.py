"""Real nodes under a privacy budget."""

import json

from tests.support import TASKS, Sites


async def test_sites_whose_run_is_made_longer_stop_stepping_until_the_budget_is_raised(tmp_path):
    sites = Sites(tmp_path, "ab", f'rounds = 30\nprivacy.epsilon = 3\ntask.name = "{TASKS}:blobs"\n')

    async def train(*overrides):
        result, _ = await sites.train(*(sites.node(name, *overrides) for name in "ab"))
        spent = json.loads((sites.out("a") / "privacy.json").read_text())["spent"]
        return result, sum(steps for *_, steps in spent), len(sites.watchers["a"].saw("budget-spent"))

    try:
        result, steps, warnings = await train()
        assert (steps, warnings, result.budget_spent_at) == (30, 0, None) and 2.97 <= result.epsilon <= 3
        result, steps, warnings = await train("rounds=60")
        assert (result.round, warnings, result.budget_spent_at) == (60, 1, steps) and steps <= 31
        assert result.epsilon <= 3
        result, more, warnings = await train("rounds=70", "privacy.epsilon=6")
        assert (more, warnings) == (steps + 10, 0) and 3 < result.epsilon <= 6
    finally:
        sites.close()
