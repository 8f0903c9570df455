from types import SimpleNamespace

import pytest

from kernelpro import hardware
from kernelpro.hardware import load_target, target_names, target_of
from kernelpro.profilers.readers.saved import read_saved
from kernelpro.records import InputError

GPUS = [target for target in map(load_target, target_names()) if target.kind == "cuda"]


def properties(name, arch, cores, clock_khz, memory_khz, bus_bits):
    return SimpleNamespace(
        name=name,
        major=arch // 10,
        minor=arch % 10,
        multi_processor_count=cores,
        clock_rate=clock_khz,
        memory_clock_rate=memory_khz,
        memory_bus_width=bus_bits,
        shared_memory_per_block_optin=101376,
        total_memory=12 << 30,
        L2_cache_size=1 << 21,
    )


@pytest.mark.parametrize("target", GPUS, ids=lambda target: target.name)
def test_a_data_file_agrees_with_its_cores_and_clock(target):
    per_clock = target.cores * target.clock_ghz / 1e3
    assert target.datasheet_tflops["fp32"] == pytest.approx(per_clock * target.core.fp32_flops, rel=0.02)
    is_halved = any("GeForce" in name or "A10G" in name for name in target.device_names)  # with fp32 sums
    tensor = target.core.fp16_flops / (2 if is_halved else 1)
    assert target.datasheet_tflops["fp16"] == pytest.approx(per_clock * tensor, rel=0.09)  # Hopper quotes a lower clock
    assert target.shared_bytes == target.core.shared_kib * 1024 - target.core.reserved_shared_bytes
    assert target.memory_gib >= 15
    assert target.copy_tbps < target.datasheet_tbps
    assert all(target.tflops[kind] < rate for kind, rate in target.datasheet_tflops.items())


def test_a_card_without_a_data_file_is_described_by_its_properties():
    target = target_of(properties("NVIDIA GeForce RTX 3060", 86, 28, 1777000, 7501000, 192))
    assert (target.name, target.arch, target.cores) == ("geforce-rtx-3060", 86, 28)
    assert target.datasheet_tbps == pytest.approx(0.36, rel=0.01)
    rates = [target.datasheet_tflops[kind] for kind in ("fp32", "tf32", "fp16")]
    assert rates == pytest.approx([12.7, 12.7, 25.5], rel=0.01)


@pytest.mark.parametrize(
    ("name", "arch", "cores", "wanted"),
    [
        ("NVIDIA B200", 100, 148, "b200"),
        ("NVIDIA GeForce RTX 5090", 120, 170, "rtx5090"),
        ("NVIDIA GeForce RTX 3090", 86, 82, "rtx3090"),
        ("NVIDIA A10G", 86, 80, "a10g"),
        ("Tesla T4", 75, 40, "t4"),
    ],
)
def test_a_card_is_known_by_its_drivers_name(name, arch, cores, wanted):
    target = target_of(properties(name, arch, cores, 1700000, 7000000, 256))
    assert (target.name, target.arch) == (wanted, arch)


@pytest.mark.parametrize(
    ("arch", "present"),
    [
        (75, ""),
        (86, "triton_mma tf32 bf16"),
        (89, "triton_mma tf32 bf16 fp8"),
        (90, "triton_mma tf32 bf16 tf32x3 fp8 tma wgmma"),
        (103, "triton_mma tf32 bf16 tf32x3 fp8 tma tensor_memory_columns"),
        (121, "triton_mma tf32 bf16 fp8 tma"),
    ],
)
def test_a_card_without_a_data_file_has_the_features_of_its_architecture(arch, present):
    target = target_of(properties("NVIDIA Other", arch, 48, 1700000, 7000000, 256))
    assert {name for name, value in vars(target.features).items() if value} == {*present.split(), "tf32_by_default"}
    assert target.memory_bytes == 12 << 30


def test_a_similar_name_or_a_slice_does_not_borrow_a_data_file():
    assert target_of(properties("NVIDIA H200", 90, 132, 1980000, 3201000, 6016)).name == "h200"
    assert target_of(properties("NVIDIA H100 NVL", 90, 132, 1785000, 2619000, 6016)).datasheet_tbps > 3.9
    assert target_of(properties("NVIDIA H200", 90, 60, 1980000, 3201000, 3008)).name == "h200-60sm"


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(InputError, match=r"a100.*h200"):
        load_target("h9000")


def test_occupancy_is_worked_out_as_nsight_compute_reports_it(fixtures):
    core = load_target("h200").core
    for kernel in read_saved(fixtures / "recordings/planted.raw-base-units.csv.xz").kernels:
        fits = core.residents(*(int(kernel[metric]) for metric in ("threads", "registers", "shared_bytes")))
        assert fits["registers"] == kernel["fit_by_registers"]
        assert min(fits.values()) * kernel["threads"] / 2048 == kernel["occupancy"]


@pytest.mark.parametrize("line", ["memory_gb = 48", 'same_as = "l4.toml"', "cores = "])
def test_a_mistake_in_a_data_file_names_the_file(line, tmp_path, monkeypatch):
    (tmp_path / "new.toml").write_text(f"{line}\n{(hardware.CHIPS / 'l4.toml').read_text()}")
    monkeypatch.setattr(hardware, "CHIPS", tmp_path)
    with pytest.raises(InputError, match=r"new\.toml does not describe a chip"):
        load_target("new")
