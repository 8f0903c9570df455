from dataclasses import replace

import pytest
import torch

from kernelpro.profilers.energy import EnergyMeter, NoEnergyCounter, measure_energy, most_frugal, proxy_joules
from kernelpro.records import Binary, Candidate, Measurement, Node, Step, Verdict


class SimulatedCard:
    """It idles at 80 W, and its counter moves ten times a second, as an H100's does."""

    def __init__(self):
        self.seconds = self.joules = self.shown = 0.0
        self.order = []

    def draw(self, watts, seconds):
        tick = (self.seconds + seconds) // 0.1 * 0.1
        if tick > self.seconds:
            self.shown = self.joules + watts * (tick - self.seconds)
        self.seconds, self.joules = self.seconds + seconds, self.joules + watts * seconds

    def arm(self, name, watts):
        def call():
            self.order += [name] * (self.order[-1:] != [name])
            self.draw(watts, 0.002)

        return call

    def read(self):
        self.draw(80, 0.00001 if self.order else 0.001)
        return self.shown

    def meter(self):
        return EnergyMeter(self.read, lambda: None, lambda: self.seconds)


def test_joules_for_a_call_much_shorter_than_the_counters_step():
    card = SimulatedCard()
    energy = measure_energy({"a": card.arm("a", 500), "b": card.arm("b", 450)}, rounds=3, meter=card.meter())
    assert energy.joules == pytest.approx({"a": 1.0, "b": 0.9}, rel=0.01)
    assert energy.above_idle_joules == pytest.approx({"a": 0.84, "b": 0.74}, rel=0.01)
    assert energy.idle_watts == pytest.approx(80, rel=0.01)
    assert card.order[2:] == ["a", "b", "a", "b"]


def test_a_counter_that_stands_still_is_reported():
    card = SimulatedCard()
    with pytest.raises(NoEnergyCounter, match="does not move"):
        measure_energy({}, meter=replace(card.meter(), read_joules=lambda: card.read() * 0))


def test_the_proxy_rises_with_each_kind_of_waste():
    binary = Binary(1000, 128, 32, 0, 0, sector_use=1)
    lean = Step("k", True, 1, bytes_moved=1 << 20, instructions=1000, binary=binary)
    wasteful = [
        replace(lean, bytes_moved=1 << 21),
        replace(lean, instructions=2000),
        replace(lean, binary=replace(binary, sector_use=0.25)),
        replace(lean, binary=replace(binary, opcodes={"STL.64": 3})),
    ]
    assert all(proxy_joules([step]) > proxy_joules([lean]) for step in wasteful)


def node(number, time_ms, joules, proxy):
    measurement = Measurement("measured", time_ms, joules=joules, proxy_joules=proxy)
    return Node(number, None, Candidate(""), Verdict("accept"), measurement)


def test_the_most_frugal_is_chosen_within_two_percent_of_the_best_time():
    assert most_frugal([node(1, 1.0, 5, 1), node(2, 1.019, 4, 2), node(3, 1.03, 1, 1)]).id == 2
    assert (
        most_frugal([node(1, 1.0, None, 1), node(2, 1.019, 0.1, 2)]).id == 1
    )  # a reading is never held against a proxy


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_twice_the_work_takes_about_twice_the_energy():
    x = torch.randn(1 << 27, device="cuda")
    energy = measure_energy({"once": lambda: x.neg_(), "twice": lambda: x.neg_().neg_()}, window_s=1, rounds=2)
    assert 1.6 < energy.joules["twice"] / energy.joules["once"] < 2.4
    assert energy.idle_watts > 0
