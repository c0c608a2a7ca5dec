import pytest

from plugin.model.gpu import is_vfio_driver, parse_address


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("0000:4a:00.0", "0000:4a:00.0"),
        ("00000000:4A:00.0", "0000:4a:00.0"),
        (" 4a:00.1\n", "0000:4a:00.1"),
        ("10000:01:00.0", "10000:01:00.0"),
    ],
)
def test_an_address_takes_the_kernels_spelling(text, address):
    assert parse_address(text) == address


def test_case_22_a_domain_other_than_zero_is_kept():
    assert parse_address("0000000F:01:00.0") == "000f:01:00.0"


@pytest.mark.parametrize("text", ["", "4a:00", "4a:20.0", "4a:00.8", "4g:00.0", "../0000:4a:00.0"])
def test_other_text_is_no_address(text):
    assert parse_address(text) is None


@pytest.mark.parametrize("driver", ["vfio-pci", "nvgrace_gpu_vfio_pci", "nvgrace-gpu-vfio-pci"])
def test_case_7_variant_drivers_count_as_vfio(driver):
    assert is_vfio_driver(driver)


@pytest.mark.parametrize("driver", [None, "", "nvidia", "pci-stub", "vfio-platform", "novfio-pci"])
def test_no_other_driver_counts_as_vfio(driver):
    assert not is_vfio_driver(driver)
