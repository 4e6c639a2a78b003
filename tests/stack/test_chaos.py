from collections import Counter

import pytest

from tests import chaos


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("fleet", "requests"), [("fixed", 300), ("auto", 150)])
def test_a_short_chaos_run_loses_nothing(tiny_vlm, tmp_path, fleet, requests):
    faults = {"kill": 3, "drain": 1, "pause": 1}
    outcome = chaos.run(tiny_vlm, tmp_path, fleet, requests, seed=1, distinct=60, faults=faults)
    assert outcome.failures == []
    assert outcome.counts["equal"] > requests * 5 / 6


def test_a_run_that_leaves_a_fault_or_a_feature_out_fails():
    harmless = chaos.Outcome(faults=Counter({"pause d": 3, "kill redis": 1}))
    assert len(harmless.shortcomings("auto")) == 9
    counts = Counter({"recoveries": 1, "by an adapter": 1, "folder hits": 1})
    counts.update(accepted=1, rejected=1)
    thorough = chaos.Outcome(counts, Counter({"kill p": 1, "kill rank": 1, "damage folder": 1}))
    assert thorough.shortcomings("fixed") == []
    assert thorough.shortcomings("auto") == ["no worker changed its role"]
