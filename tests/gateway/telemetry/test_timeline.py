from types import SimpleNamespace

from epd_gateway.output import Progress, TimelineEntry
from epd_gateway.telemetry import events, timeline


def test_each_second_is_charged_to_the_stage_that_ended_it(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(timeline, "time", SimpleNamespace(monotonic=lambda: clock.now))
    story = timeline.Timeline()
    for clock.now, event in [
        (1, events.PlanBuilt(40)),
        (3, events.DecodeReserved(0, needs_prefill=True)),
        (4, events.PrefillReserved("p", 16, (b"unit",))),
        (4, events.EncodeStarted("e", b"unit")),
        (6, events.PrefillAdvanced(awaits_units=True)),
        (6, events.PullRequested("d1")),
        (14, events.UnitReady(b"unit", encoded=True)),
        (19, events.PrefillAdvanced(awaits_units=False)),
        (19, events.PullRequested("d1")),
        (21, events.DecodeRunning("d1")),
        (30, events.AttemptEnded()),
        (30, events.Resuming("t", None)),
        (31, events.DecodeReserved(39, needs_prefill=False)),
        (31, events.DecodeRunning("d2")),
        (40, events.AttemptEnded()),
    ]:
        story.record(event)

    seconds = {"plan": 1, "queue": 4, "encode": 10, "prefill": 5, "transfer": 2, "decode": 18}
    assert story.stage_seconds == seconds
    assert (story.cached_tokens, story.encoded_units, story.recoveries) == (16, {b"unit"}, 1)
    assert story.entries == [
        TimelineEntry("prefill", "p", 4, 19, ""),
        TimelineEntry("encode", "e", 4, 14, "encoded"),
        TimelineEntry("transfer", "d1", 6, 21, ""),
        TimelineEntry("decode", "d1", 21, 30, ""),
        TimelineEntry("decode", "d2", 31, 40, ""),
    ]


def test_progress_counts_each_unit_once_whichever_cache_has_it_and_however_often_it_is_tried():
    story = timeline.Timeline()
    for event, encoded, reused in [
        (events.DecodeReserved(0, needs_prefill=True), 0, 0),
        (events.PrefillReserved("p", 16, (b"a", b"b", b"c")), 0, 2),
        (events.UnitReady(b"a", encoded=True), 1, 2),
        (events.UnitReady(b"b", encoded=False), 1, 3),
        (events.AttemptEnded(), 1, 3),
        (events.PrefillReserved("p2", 0, (b"a", b"c", b"d")), 1, 2),
        (events.UnitReady(b"a", encoded=False), 1, 2),
        (events.UnitReady(b"c", encoded=True), 2, 2),
        (events.DecodeReserved(39, needs_prefill=False), 2, 3),
    ]:
        story.record(event)
        assert story.progress(5) == Progress(encoded, 5, reused), event
