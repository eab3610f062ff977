"""The arithmetic and the report of ./dev bench."""

from xml.etree import ElementTree

import pytest
import torch
from compare import limits, report, rows, wide_products
from compare.jobs import llama
from compare.time_steps import build_llama


@pytest.mark.parametrize(("parameters", "layers"), [(1.26e9, 22), (5.4e8, 8)])
def test_the_models_have_their_stated_sizes(parameters, layers):
    job = llama(parameters)
    assert (job.width, job.layers) == (2048, layers)
    with torch.device("meta"):
        assert build_llama(job).num_parameters() == pytest.approx(parameters, rel=0.01)


def test_a_deeper_model_has_ten_times_the_layers():
    assert llama(1e9, 10).layers / llama(1e9).layers == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "cached", "moved"),
    [
        ({}, 0, 27),
        ({}, 2, 21),
        ({}, 5, 15.375),
        ({"accumulate": 8}, 0, 118),
        ({"state": "int8"}, 4, 6.5),
        ({"lora": True}, 1, 2),
    ],
)
def test_least_traffic_a_parameter(changes, cached, moved):
    assert sum(limits.least_traffic(llama(1e9)._replace(**changes), 1, cached)) == moved


def test_the_backward_pass_cannot_hide_behind_the_update(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 1})
    own = {"parameters": 1e9, "host_bytes": 4e9, "disk_rate": 5e9, "stolen_per_byte": 0.2e-9}
    own |= {"passes_seconds": 2, "passes_backward_seconds": 1.5, "passes_cpu_seconds": 4}
    # The update moves 15 GB and the backward pass 2.
    assert limits.limits_of(llama(1e9), own, 1) == pytest.approx((3.4, 3 + 1.5, 3 + 1.7))


def test_a_fast_row_that_takes_too_much_memory_is_missed():
    line = rows.Line("a <b>", 2, {"seconds": 1}, {"seconds": 3}, conditions={"RAM": False})
    assert "| **3.00x** | 2x (missed, RAM) |" in report.table([line])
    assert "a <b>" in ElementTree.fromstring(report.plot([line])).itertext()


def test_a_product_by_tiles_is_rounded_once(monkeypatch):
    monkeypatch.setattr(wide_products, "TILE", 16)
    # Whole numbers, whose sums are exact in fp32 but not in bf16.
    left, right = torch.randint(-99, 99, (37, 50)), torch.randint(-99, 99, (21, 50)).t()
    result = wide_products.product(left.bfloat16(), right.bfloat16())
    assert torch.equal(result, (left @ right).bfloat16())
