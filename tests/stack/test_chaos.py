from tests import chaos


def test_a_short_chaos_run_loses_nothing(tiny_vlm):
    outcome = chaos.run(
        tiny_vlm, 300, seed=1, distinct=60, faults={"kill": 3, "drain": 1, "pause": 1}
    )
    assert outcome.failures == []
    assert outcome.counts["equal"] > 250
    assert outcome.counts["recoveries"] > 0
    assert outcome.faults.total() > 0
