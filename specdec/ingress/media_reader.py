"""Decodes clips and images in processes that can be ended, and remembers the latest."""

import asyncio
import hashlib
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from contextlib import suppress
from threading import Thread
from typing import Any

from specdec.errors import InvalidRequestError, UnavailableError
from specdec.models.files import model_folder
from specdec.protocol.media import Media, MediaLimits, MediaRequest

_MAX_PROCESSES = 2
_CACHE_BYTES = 512 << 20


class MediaReader:
    """Belongs to one event loop."""

    def __init__(self, model: str, limits: MediaLimits, *, cache_bytes: int = _CACHE_BYTES) -> None:
        self._folder = str(model_folder(model))
        self.limits = limits
        self._turns = asyncio.Semaphore(_MAX_PROCESSES)
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._is_closed = False
        self._cache: OrderedDict[tuple[bytes, MediaRequest], Media] = OrderedDict()
        self._free_bytes = self._cache_bytes = cache_bytes

    def start(self) -> None:
        """Warms a process, without waiting for it."""
        if not (self._idle or self._busy or self._is_closed):
            self._idle.append(_Process(self._folder))

    def close(self) -> None:
        self._is_closed = True
        for process in (*self._idle, *self._busy):
            process.end()
        self._idle.clear()

    async def read(
        self, data: bytes, *, is_video: bool, fps: float | None, max_frames: int | None, max_tokens: int
    ) -> Media:
        """Takes frames at `fps`, or else all, and thins them to `max_frames`. With neither, the model chooses."""
        request = MediaRequest(is_video, fps, max_frames, max_tokens)
        key = (await asyncio.to_thread(hashlib.sha256, data)).digest(), request
        if key not in self._cache:
            async with self._turns:
                if key not in self._cache:  # a request ahead in the queue may have brought it
                    return self._remember(key, await self._decode(data, request))
        self._cache.move_to_end(key)
        media = self._cache[key]
        request.check_tokens(media.min_tokens, len(media.timestamps))
        return media

    def _remember(self, key: tuple[bytes, MediaRequest], media: Media) -> Media:
        if key not in self._cache and media.num_bytes <= self._cache_bytes:
            self._cache[key] = media
            self._free_bytes -= media.num_bytes
            while self._free_bytes < 0:
                self._free_bytes += self._cache.popitem(last=False)[1].num_bytes
        return media

    async def _decode(self, data: bytes, request: MediaRequest) -> Media:
        if self._is_closed:
            raise UnavailableError("the server is shutting down")
        self._idle = [process for process in self._idle if process.is_alive()]
        process = self._idle.pop() if self._idle else _Process(self._folder)
        self._busy.add(process)
        try:
            result = await self._ask(process, data, request)
            self._idle.append(process)
        except BaseException:
            process.end()
            raise
        finally:
            self._busy.remove(process)
            self.start()
        if isinstance(result, Exception):
            raise result
        return result

    async def _ask(self, process: "_Process", data: bytes, request: MediaRequest) -> Media | Exception:
        seconds = self.limits.decode_seconds
        try:
            await asyncio.to_thread(process.wait_until_ready)
            return await asyncio.wait_for(asyncio.to_thread(process.run, (data, request, self.limits)), seconds)
        except TimeoutError:
            raise InvalidRequestError(f"{request.kind}: decoding took more than the limit of {seconds:g} s") from None
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            if self._is_closed or not process.is_ready:
                raise UnavailableError(f"the {request.kind} decoder is not running") from error
            raise InvalidRequestError(f"{request.kind}: the decoder crashed on this file") from error


class _Process:
    """Started as a module: multiprocessing would run the user's script again."""

    def __init__(self, folder: str) -> None:
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", "specdec.ingress.media_process", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            process_group=0,  # Ctrl-C is for the parent
        )
        self.is_ready = False

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def wait_until_ready(self) -> None:
        if not self.is_ready:
            pickle.load(self._child.stdout)
            self.is_ready = True

    def run(self, job: object) -> Any:
        pickle.dump(job, self._child.stdin, pickle.HIGHEST_PROTOCOL)
        self._child.stdin.flush()
        return pickle.load(self._child.stdout)

    def end(self) -> None:
        """Also frees a thread that waits for it. Reaping it takes a moment, so nobody waits for that."""
        self._child.kill()
        Thread(target=self._reap, daemon=True).start()

    def _reap(self) -> None:
        with suppress(BrokenPipeError):
            self._child.stdin.close()
        self._child.stdout.close()
        self._child.wait()
