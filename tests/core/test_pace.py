from epd.pace import PaceMeter, work_of


class Meter(PaceMeter):
    def __init__(self):
        self.now_s = 0.0
        super().__init__("language", lambda: self.now_s)

    def after(self, *steps_s):
        for elapsed_s in steps_s:
            self.now_s += elapsed_s
            self.add(elapsed_s, 4)
        pace = self.report()
        return pace and (pace.step_s, pace.step_work, pace.sustained)


def test_a_few_steps_give_a_pace_and_only_seconds_of_them_sustain_it():
    meter = Meter()
    assert meter.after() is None
    assert meter.after(0.25) == (0.25, 4, False)
    assert meter.after(*[0.25] * 10) == (0.25, 4, False)
    assert meter.after(0.25) == (0.25, 4, True)


def test_a_hiccup_changes_nothing_a_lasting_slowness_does_and_a_recovery_shows_at_once():
    meter = Meter()
    assert meter.after(*[0.25] * 12, 30) == (0.25, 4, True)
    assert meter.after(2.5, 2.5) == (2.5, 4, True)
    assert meter.after(*[0.25] * 4) == (0.25, 4, True)


def test_a_worker_that_is_slow_in_bursts_is_slow():
    assert Meter().after(*[*[0.0625] * 7, 1.5625] * 3) == (0.25, 4, True)


def test_a_pace_goes_stale_without_steps_but_not_during_a_long_one():
    meter = Meter()
    meter.after(100, 100, 100)
    meter.now_s += 100
    assert meter.after() == (100, 4, True)
    meter.now_s += 21
    assert meter.after() == (100, 4, False)


def test_a_long_context_is_more_work():
    assert work_of(2 + 3, 3 * 4096) == 2 + 3 * 2
