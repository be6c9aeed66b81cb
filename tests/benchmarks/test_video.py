from benchmarks import clips, video
from tests.servers import write_config
from tests.video.clips import make_clip


def test_each_way_of_decoding_gets_a_line(tmp_path, video_model, decoding_in_process, capsys):
    verifier = {"model": video_model("smolvlm"), "device": "cpu"}
    model = {"name": "v", "verifier": verifier, "drafter": {"model": "self", "precision": "w8a8"}}
    clip = tmp_path / "clip.mp4"
    clip.write_bytes(make_clip())
    config = write_config(tmp_path, {"models": [model]})
    video.main(config, [clip], frames=2, max_tokens=12, side=["off", "drafter"], transformers=["float32"])
    cold, theirs, _, plain, drafted = capsys.readouterr().out.splitlines()
    assert f"prompt_tokens={theirs.split()[-3]}," in cold
    assert plain.split()[3:] == ["1.00", "0.0", "0.000", drafted.split()[-1]]
    assert float(drafted.split()[3]) > 1


def test_an_8_bit_tower_is_near_but_not_equal(video_model, tmp_path, capsys):
    (tmp_path / "clip.mp4").write_bytes(make_clip())
    clips.tower(video_model("smolvlm"), [tmp_path / "clip.mp4"], frames=2, max_tokens=6)
    assert 0 < float(capsys.readouterr().out.split()[1]) < 0.5
