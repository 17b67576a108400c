"""When optimizer state takes the place of activations, on a modelled bus."""

from offload_jobs import Mark

from torch_pool._offloading.balance import Balance

ROOM, STATE, FORWARD = 2000, 300, 50


def trades(balance, overflows, rate=4, state=STATE, forward=FORWARD):
    """Kernels hide `rate * forward` bytes of each step's overflow. Yields each step's trade."""
    traded = 0
    for overflow in overflows:
        sent = overflow - min(traded, overflow)
        balance.note_pass(sent, Mark(0), [(Mark(forward), Mark(max(forward, sent / rate)))])
        traded = balance.trade(overflow, state, ROOM)
        yield traded


def test_activations_that_the_bus_keeps_up_with_stay():
    assert set(trades(Balance(), [50, 50, 50, 250, 250, 250])) == {0}


def test_state_takes_the_place_of_the_excess_and_then_stays():
    assert list(trades(Balance(), [400] * 6)) == [0, 200, 200, 200, 200, 200]
    assert list(trades(Balance(), [900] * 3)) == [0, STATE, STATE]


def test_a_little_state_is_not_worth_it():
    assert set(trades(Balance(), [900] * 6, state=50)) == {0}


def test_state_comes_back_at_once():
    assert list(trades(Balance(), [900, 900, 100, 0]))[1:] == [STATE, 0, 0]


def test_batches_that_vary_soon_leave_the_state_alone():
    assert set(list(trades(Balance(), [900, 900, 900, 100] * 20))[4:]) == {0}


def test_a_bus_or_a_host_that_is_slow_for_a_while_changes_nothing():
    balance = Balance()
    assert list(trades(balance, [400] * 2))[-1] == 200
    assert set(trades(balance, [400] * 20, rate=1)) == {200}
    assert set(trades(balance, [400] * 4, forward=4 * FORWARD)) == {200}


def test_a_pass_is_read_only_once_all_its_marks_have_passed():
    balance, late = Balance(), Mark(60)
    late.query = lambda: False
    balance.note_pass(400, Mark(0), [(Mark(30), late), (Mark(80), Mark(100))])
    assert [balance.trade(400, STATE, ROOM) for _ in range(3)] == [0, 0, 0]
    del late.query
    assert [balance.trade(400, STATE, ROOM) for _ in range(3)] == [0, 200, 200]
