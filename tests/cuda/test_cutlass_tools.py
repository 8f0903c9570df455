import pytest

from kernelpro.hardware import load_target
from kernelpro.records import InputError
from kernelpro.tools.cutlass import check_smem_layout, find_cutlass, sources

FILES = {
    "include/cute/tensor.hpp": "#pragma once\n// uses Swizzle\n" + "\n" * 20 + "Swizzle<3,4,3> later;\n",
    "include/cute/swizzle.hpp": "\n" * 9 + "template <int B>\nstruct Swizzle\n{\n};\n" + "// filler\n" * 400,
    "examples/48_hopper/gemm.cu": "// A warp-specialized kernel [bold]with TMA\nint main() {}\n",
    "notes.txt": "private",
}


@pytest.fixture
def cutlass(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "checkout" / name).write_text(text)
    (tmp_path / "outside.h").write_text("private")
    (tmp_path / "checkout/include/link.h").symlink_to(tmp_path / "outside.h")
    return find_cutlass(tmp_path / "checkout")


def test_a_definition_comes_before_its_uses(cutlass):
    first, *others = cutlass.search("swizzle").split("\n\n")
    assert first.startswith("include/cute/swizzle.hpp") and "   11  struct Swizzle" in first
    assert all(other.startswith("include/cute/tensor.hpp") for other in others) and len(others) == 2


def test_a_search_can_be_narrowed_and_says_what_it_did_not_find(cutlass):
    found = cutlass.search("TMA multicast (kernel", under="examples/")
    assert found.startswith("Found nowhere: multicast.") and "examples/48_hopper/gemm.cu" in found
    assert cutlass.search("swizzle", under="examples") == "Found nowhere: swizzle."
    for bad in ({"query": "  "}, {"query": "a", "under": "../.."}, {"query": "a", "limit": 0}):
        with pytest.raises(InputError):
            cutlass.search(**bad)


def test_reading_gives_a_numbered_range_of_bounded_length(cutlass):
    expected = "include/cute/swizzle.hpp, lines 10-11 of 413\n   10  template <int B>\n   11  struct Swizzle"
    assert cutlass.read("cute/swizzle.hpp", 10, 11) == expected
    assert cutlass.read("include/cute/swizzle.hpp", 1, 10**9).count("\n") == sources.MOST_LINES
    with pytest.raises(InputError, match="has lines 1 to 413"):
        cutlass.read("cute/swizzle.hpp", 500)
    with pytest.raises(InputError, match=r"did you mean include/cute/swizzle\.hpp"):
        cutlass.read("swizzle.hpp")


@pytest.mark.parametrize("path", ["../outside.h", "include/../../outside.h", "include/link.h", "notes.txt"])
def test_nothing_but_its_sources_can_be_read(cutlass, path):
    with pytest.raises(InputError, match="has no file"):
        cutlass.read(path)


def test_where_cutlass_is_looked_for(cutlass, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_PATH", str(cutlass.root))
    assert find_cutlass() == cutlass
    with pytest.raises(InputError, match="not a CUTLASS checkout"):
        find_cutlass(tmp_path)
    monkeypatch.delenv("CUTLASS_PATH")
    monkeypatch.setattr(sources, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"\.\[cute\]"):
        find_cutlass()


def test_in_the_real_package_a_name_leads_to_its_definition(monkeypatch):
    if not sources.find_spec("cutlass_library"):
        pytest.skip("needs nvidia-cutlass")
    monkeypatch.delenv("CUTLASS_PATH", raising=False)
    assert "struct SM90_TMA_LOAD_3D" in find_cutlass().search("SM90_TMA_LOAD_3D", limit=1)


def faults(*arguments, **options):
    return {x.rule: x.message for x in check_smem_layout(*arguments, **options) if x.severity != "info"}


@pytest.mark.parametrize(("swizzle", "columns"), [(128, 64), (64, 32), (32, 16), (128, 256)])
def test_a_swizzle_that_fits_its_rows_has_no_conflicts(swizzle, columns):
    assert faults(128, columns, "bf16", swizzle) == {}


def test_the_faults_of_a_layout():
    assert "takes 8 turns" in faults(128, 64, "bf16", 0)["bank-conflicts"]
    assert "takes 2 turns" in faults(128, 16, "bf16", 0)["bank-conflicts"]
    assert faults(128, 64, "bf16", 0, padding=8).keys() == {"padded-rows"}
    assert "row-alignment" in faults(32, 32, "fp32", 0, padding=1)
    assert faults(128, 32, "bf16", 128).keys() == {"swizzle-span"}
    assert faults(260, 64, "bf16").keys() == {"atom-rows", "tma-box"}
    assert faults(256, 64, "bf16", stages=7) == {}
    assert "229376 bytes" in faults(256, 64, "bf16", stages=7, target=load_target("a100"))["shared-memory"]
    for bad in ((8, 8, "bf17"), (0, 8, "bf16"), (8, 8, "bf16", 48)):
        with pytest.raises(InputError):
            check_smem_layout(*bad)
