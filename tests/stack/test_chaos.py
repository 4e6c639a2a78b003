from collections import Counter

from tests import chaos


def test_a_short_chaos_run_loses_nothing(tiny_vlm):
    outcome = chaos.run(
        tiny_vlm, 300, seed=1, distinct=60, faults={"kill": 3, "drain": 1, "pause": 1}
    )
    assert outcome.failures == []
    assert outcome.counts["equal"] > 250


def test_a_run_that_kills_no_worker_or_resumes_nothing_fails():
    harmless = chaos.Outcome(faults=Counter({"pause d": 3, "kill redis": 1}))
    assert harmless.shortcomings() == ["no worker was killed", "no request resumed"]
    assert chaos.Outcome(Counter(recoveries=1), Counter({"kill p": 1})).shortcomings() == []
