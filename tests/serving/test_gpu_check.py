"""GPUs that torch cannot use. The devices, the driver's file and torch's answers are made up."""

from types import SimpleNamespace

import pytest
import torch

from serving.engines.gpu_check import check_gpus
from serving.engines.reward import RewardModel
from serving.engines.vllm.launcher import GpuInfo, _detect_gpus
from submission.errors import SlipwayError
from submission.gpus import has_gpu_device
from submission.settings.serving import ServingSettings
from tests.serving.predictors import run_predictor
from tests.support.gpus import stand_in_gpus

VLLM = ServingSettings(engine="vllm")
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080). Please update your GPU driver."


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(*, pod, cuda="13.0", driver="580.65.06", failure=None, capability=(8, 9)):
        def init():
            if failure:
                raise RuntimeError(failure)

        for name in ("CUDA_VISIBLE_DEVICES", "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name, raising=False)
        if pod:
            monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        version = tmp_path / "version"
        version.write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Fri May 23 2025\nGCC 12.3.0\n")
        monkeypatch.setattr("serving.engines.gpu_check._DRIVER_VERSION_FILE", version)
        monkeypatch.setattr("submission.gpus._GPU_DEVICES", [version])
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda and not failure))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 if cuda else 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])

    return set_up


@pytest.mark.parametrize("serving", [VLLM, ServingSettings()], ids=["vllm", "embedded"])
@pytest.mark.parametrize(
    ("found", "cause"),
    [
        ({"driver": "570.86.10", "failure": TOO_OLD}, r"driver is 570\.86\.10, and torch's CUDA 13\.0 needs 580 or"),
        ({"failure": "Error 802: system not yet initialized\nframe #0"}, r"not yet initialized\. Check the GPUs"),
        ({"cuda": None}, "is built for CPUs only"),
        ({"capability": (7, 0)}, r"compute capability 7\.0, and torch \S+ needs 7\.5 or more"),
    ],
)
def test_a_pod_that_cannot_use_its_gpus_says_why(machine, serving, found, cause):
    machine(pod=True, **found)
    with pytest.raises(SlipwayError, match=f"^torch cannot use the GPUs: .*{cause}"):
        check_gpus(serving)


def test_gpus_that_work_reach_vllm_even_on_an_old_driver_with_compatibility_libraries(machine, caplog):
    machine(pod=True, driver="570.86.10", capability=(12, 0))
    check_gpus(VLLM)
    assert not caplog.text
    assert _detect_gpus(0.0, {}) == GpuInfo(2, 0.0, 120)


def test_outside_a_pod_only_a_vllm_that_needs_them_fails(machine, caplog):
    machine(pod=False, driver="570.86.10", failure=TOO_OLD)
    with pytest.raises(SlipwayError, match="needs 580 or later"):
        check_gpus(VLLM)
    check_gpus(ServingSettings())
    assert "computes on the CPU: the NVIDIA driver is 570.86.10" in caplog.text
    machine(pod=False, cuda=None)
    check_gpus(VLLM)
    assert "built for CPUs only" in caplog.text


def test_a_vllm_with_a_torch_of_its_own_gets_all_of_the_gpus(machine, artifact, caplog):
    machine(pod=True, driver="570.86.10", failure=TOO_OLD)
    check_gpus(ServingSettings(engine="vllm", vllm={"python": "/other/python"}))
    assert "needs 580 or later" in caplog.text
    assert _detect_gpus(RewardModel(artifact(role="reward")).warm_up(64, 16), {}) == GpuInfo(2)


def test_vllms_own_build_decides_whether_it_uses_the_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in_gpus(tmp_path, ("H100", 80), ("H100", 80))["PATH"])
    assert _detect_gpus(0.0, {"vllm": "0.32.0"}) == GpuInfo(2, 0.0, 90, "H100")
    assert _detect_gpus(0.0, {"vllm": "0.32.0+cpu"}) == GpuInfo()


def test_a_reward_models_share_is_its_own_memory_and_not_its_neighbours(artifact, monkeypatch):
    model = RewardModel(artifact(role="reward"))
    monkeypatch.setattr(model, "score", lambda rows: [])
    monkeypatch.setattr(model, "_device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * 2**29)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * 2**30))
    assert model.warm_up(64, 16) == 2 / 80


def test_hidden_gpus_are_not_asked_about(machine, monkeypatch, caplog):
    machine(pod=True, failure=TOO_OLD)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    check_gpus(VLLM)
    assert not caplog.text


@pytest.mark.skipif(has_gpu_device(), reason="it needs a machine without a GPU")
def test_a_pod_whose_gpus_did_not_reach_its_container_ends_with_one_plain_message(artifact):
    pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "NVIDIA_VISIBLE_DEVICES": "GPU-1a2b"}
    with run_predictor("--model", artifact(), environment=pod) as server:
        status, last_line = server.failure()
        assert status == 1 and "Set the serving class's runtime_class" in last_line
        assert "Traceback" not in server.log
    with run_predictor("--model", artifact(), environment=pod | {"NVIDIA_VISIBLE_DEVICES": "all"}) as server:
        assert server.wait_until_ready().predict("hello").ok
