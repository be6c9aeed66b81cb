"""The decoding processes. Each takes seconds to start, so a test tells a longer story than usual."""

import asyncio
import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from specdec.errors import InvalidRequestError, UnavailableError
from specdec.ingress.media_reader import MediaReader
from specdec.protocol.media import MediaLimits
from tests.video.clips import make_clip, make_image
from tests.video.reading import read_clip

FRAME_BYTES = 3 * 32 * 32


def decoders(parent, folder):
    def is_decoder(child):
        try:
            return child.cmdline()[-2:] == ["specdec.ingress.media_process", folder]
        except psutil.Error:
            return False

    return list(filter(is_decoder, parent.children()))


def read(reader, seed, max_tokens=1000):
    return reader.read(make_clip(4, seed=seed), is_video=True, fps=4, max_frames=None, max_tokens=max_tokens)


async def stall(reader, process, seed):
    """A read that hangs in `process`."""
    process.suspend()
    task = asyncio.create_task(read(reader, seed))
    while not reader._busy:
        await asyncio.sleep(0.01)
    return task


def run(folder, story, limits=None, **settings):
    async def main():
        reader = MediaReader(folder, limits or MediaLimits(), **settings)
        reader.start()
        try:
            await story(reader, *decoders(psutil.Process(), folder))
        finally:
            started = decoders(psutil.Process(), folder)
            reader.close()
        assert not psutil.wait_procs(started, timeout=30)[1]
        with pytest.raises(UnavailableError):
            await read(reader, 99)

    asyncio.run(main())


def test_results_are_remembered_and_a_crash_fails_one_request(video_model, adapter_of):
    async def story(reader, process):
        first, second = await read(reader, 0), await read(reader, 1)
        expected = read_clip(adapter_of("smolvlm"), make_clip(4), fps=4)
        assert [piece.digest for piece in first.pieces] == [piece.digest for piece in expected.pieces]
        assert await read(reader, 0) is first
        await read(reader, 2)
        assert await read(reader, 0) is first
        with pytest.raises(InvalidRequestError, match="4 frames take 64 tokens"):
            await read(reader, 0, max_tokens=63)
        assert await read(reader, 1) is not second

        with pytest.raises(InvalidRequestError, match="none of the formats"):
            await reader.read(make_clip(), is_video=False, fps=None, max_frames=None, max_tokens=1000)
        image = await reader.read(make_image(), is_video=False, fps=None, max_frames=None, max_tokens=1000)
        assert image.width == 64
        assert decoders(psutil.Process(), video_model("smolvlm")) == [process]

        hanging = await stall(reader, process, 3)
        assert len((await read(reader, 4)).pieces) == 4
        process.kill()
        with pytest.raises(InvalidRequestError, match="crashed"):
            await hanging

        [other] = decoders(psutil.Process(), video_model("smolvlm"))
        cancelled = await stall(reader, other, 5)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert not psutil.wait_procs([other], timeout=30)[1]

    run(video_model("smolvlm"), story, cache_bytes=8 * FRAME_BYTES)


def test_a_hanging_process_is_ended_and_replaced(video_model):
    async def story(reader, process):
        await read(reader, 0)
        with pytest.raises(InvalidRequestError, match="more than the limit of 2 s"):
            await (await stall(reader, process, 1))
        assert not psutil.wait_procs([process], timeout=30)[1]
        assert len((await read(reader, 1)).pieces) == 4

    run(video_model("smolvlm"), story, MediaLimits(decode_seconds=2))


def test_a_script_without_a_main_guard_works_and_its_processes_die_with_it(video_model, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(make_clip(4))
    (tmp_path / "script.py").write_text(
        "import asyncio, sys\n"
        "from specdec.protocol.media import MediaLimits\n"
        "from specdec.ingress.media_reader import MediaReader\n"
        "reader, data = MediaReader(sys.argv[1], MediaLimits()), open('clip.mp4', 'rb').read()\n"
        "media = asyncio.run(reader.read(data, is_video=True, fps=4, max_frames=None, max_tokens=99))\n"
        "print(len(media.pieces), 'torch' in sys.modules, flush=True)\n"
        "input()\n"
    )
    command = [sys.executable, "script.py", video_model("smolvlm")]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        assert script.stdout.readline() == "4 False\n"
        [process] = decoders(psutil.Process(script.pid), video_model("smolvlm"))
        script.kill()
    # An orphan that nobody reaps stays a zombie.
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(300):
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.1)
        process.kill()
        pytest.fail("the decoder outlived its parent")
