import torch

from nflkit.runs.sweeps import pool


def test_each_worker_is_assigned_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [
        environment["CUDA_VISIBLE_DEVICES"] for environment in pool.create_worker_environments(True, None, 9)
    ] == [
        "3",
        "5",
    ]
