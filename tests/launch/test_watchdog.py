from neurst_like.launch.watchdog import Watchdog


def watched(seconds, heartbeats, training=True):
    """`heartbeats(second)` gives each rank's (ticks, collective counter), or None if silent."""
    watchdog = Watchdog(2, 10)
    watchdog.training = training
    for second in range(seconds):
        watchdog.advance(1)
        for rank, heartbeat in enumerate(heartbeats(second)):
            if heartbeat:
                watchdog.record(rank, *heartbeat)
    return watchdog


def test_slow_progress_is_no_stall():
    assert not watched(100, lambda second: [(second // 8, 0), (0, 1)]).stalled()


def test_the_rank_that_the_others_wait_for_is_named():
    watchdog = watched(13, lambda second: [(5, 1), (5, 0)])
    assert (watchdog.stalled(), watchdog.stalled_ranks()) == (True, [1])


def test_a_silent_rank_is_named_even_inside_a_collective():
    watchdog = watched(15, lambda second: [(5, 1) if second < 2 else None, (5, 1)])
    assert (watchdog.stalled(), watchdog.stalled_ranks()) == (True, [0])


def test_all_ranks_may_take_long_over_their_data():
    assert not watched(100, lambda second: [(0, 0), (0, 0)], training=False).stalled()


def test_a_suspended_launcher_blames_no_rank():
    watchdog = watched(2, lambda second: [(second, 0), (second, 0)])
    watchdog.advance(3600)
    assert not watchdog.stalled()


def test_a_rank_is_silent_if_its_heartbeat_is_old_or_never_came():
    watchdog = watched(6, lambda second: [(0, 0) if second < 2 else None, None])
    assert (watchdog.silent(5), watchdog.silent(3)) == ([1], [0, 1])


def test_the_time_in_which_hosts_start_their_workers_is_no_stall():
    watchdog = watched(0, None)
    for second in range(110):
        watchdog.advance(1, starting=second < 100)
        assert not watchdog.stalled()
    watchdog.advance(1)
    assert watchdog.stalled()
