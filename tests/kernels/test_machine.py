from specdec.kernels import machine


def test_a_containers_limits_come_before_the_machines(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert machine.default_threads() >= 1
    assert machine.available_memory() > 1000
    for name, text in {"cpu.max": "50000 100000", "memory.max": "1000", "memory.stat": "anon 300\nfile 600"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    assert (machine.default_threads(), machine.available_memory()) == (1, 700)
