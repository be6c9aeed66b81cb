"""A decoding process. It says when it is ready, then answers each pickled job on its input with a pickled result."""

import os
import pickle
import sys
import traceback
from queue import SimpleQueue
from threading import Thread
from typing import Any

from specdec.errors import InvalidRequestError, SpecdecError


def main(model: str) -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the results
    jobs: SimpleQueue[Any] = SimpleQueue()
    Thread(target=_receive, args=(jobs,), daemon=True).start()

    # These take seconds to import, during which the parent may already end.
    from PIL import Image

    from specdec.models.vision.families import load_adapter
    from specdec.video.decoding import decode

    def answer(data: bytes, request: Any, limits: Any) -> object:
        try:
            return decode(data, request, adapter, limits)
        except SpecdecError as error:
            return error
        except Exception as error:
            traceback.print_exc()
            return InvalidRequestError(f"{request.kind}: the file does not decode: {error!r}")

    def send(result: object) -> None:
        pickle.dump(result, results, pickle.HIGHEST_PROTOCOL)
        results.flush()

    Image.MAX_IMAGE_PIXELS = None  # `MediaLimits` decides
    adapter = load_adapter(model)
    _ = adapter.processor
    send("ready")
    while True:
        send(answer(*jobs.get()))


def _receive(jobs: SimpleQueue[Any]) -> None:
    """The input closes when the parent ends, however it ends, and takes this process along even in mid-job."""
    try:
        with os.fdopen(os.dup(0), "rb") as source:
            while True:
                jobs.put(pickle.load(source))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
