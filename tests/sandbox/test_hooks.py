from contextlib import ExitStack

from kernelpro.intercept.hooks import Hook


class Owner:
    def call(self, heard):
        return [*heard, "original"]


def listener(name):
    return lambda onward, owner, heard: onward(owner, [*heard, name])


def test_listeners_hear_latest_first_and_may_leave_in_any_order():
    original, hook, first, second = Owner.call, Hook(Owner, "call"), ExitStack(), ExitStack()
    first.enter_context(hook.listening(listener("first")))
    second.enter_context(hook.listening(listener("second")))
    assert Owner().call([]) == ["second", "first", "original"]
    first.close()
    assert Owner().call([]) == ["second", "original"]
    second.close()
    assert Owner.call is original
