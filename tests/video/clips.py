"""Generated clips and images. A frame's number can be read back from its pixels."""

import io
import os
from fractions import Fraction

import av
import numpy as np
from PIL import Image, TiffImagePlugin

FORMATS = {  # container, codec, pixel format, encoder options
    "mp4": ("mp4", "libx264", "yuv420p", {"preset": "veryfast", "g": "12", "sc_threshold": "0"}),
    "mov": ("mov", "mjpeg", "yuvj420p", {}),
    "mkv": ("matroska", "libx264", "yuv420p", {"preset": "veryfast", "x264-params": "keyint=12:open-gop=1:b-adapt=0"}),
    "webm": ("webm", "libvpx-vp9", "yuv420p", {"deadline": "realtime", "cpu-used": "8", "g": "12"}),
    "av1": ("mp4", "libsvtav1", "yuv420p", {"preset": "12", "g": "12"}),
    "gif": ("gif", "gif", "rgb8", {}),
    "avi": ("avi", "libx264", "yuv420p", {"preset": "veryfast", "x264-params": "keyint=12:b-adapt=0"}),
    "ts": ("mpegts", "libx264", "yuv420p", {"preset": "veryfast", "g": "12"}),
    "lossless": ("matroska", "ffv1", "bgr0", {}),
}
ALPHA_FORMATS = {
    "vp8 with alpha": ("webm", "libvpx", "yuva420p", {"auto-alt-ref": "0", "g": "12"}),
    "vp9 with alpha": ("webm", "libvpx-vp9", "yuva420p", {"deadline": "realtime", "cpu-used": "8", "g": "12"}),
    "prores 4444": ("mov", "prores_ks", "yuva444p10le", {}),
}
_BITS = 8


def make_frames(count, width=64, height=48, seed=0):
    """uint8 [count, height, width, 3]: random colours below a band that spells the frame's number in binary."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, 6, 8, 3), np.uint8)
    blocks[:, :2] = 255 * (np.arange(count)[:, None] >> np.arange(_BITS) & 1)[:, None, :, None]
    return blocks[:, np.arange(height) * 6 // height][:, :, np.arange(width) * 8 // width]


def frame_number(pixels):
    """Of a frame [3, height, width], however it was resized."""
    _, height, width = pixels.shape
    band = pixels[1, height // 6, (2 * np.arange(_BITS) + 1) * width // (2 * _BITS)]
    return int((band > 127) @ (1 << np.arange(_BITS)))


def make_clip(frames=8, *, fps=4, width=64, height=48, seed=0, kind="mp4", times=None, setup=None, options=None):
    """`frames` is a count or the frames themselves, and `times` when each appears. `setup` gets the stream."""
    if isinstance(frames, int):
        frames = make_frames(frames, width, height, seed)
    container_format, codec, pixel_format, codec_options = (FORMATS | ALPHA_FORMATS)[kind]
    tick = Fraction(1, 1000) if times is not None else 1 / Fraction(fps)
    file = io.BytesIO()
    with av.open(file, "w", container_format, container_options=options or {}) as container:
        stream = container.add_stream(codec, rate=Fraction(fps), options=codec_options)
        stream.height, stream.width = frames[0].shape[:2]
        is_odd = stream.height % 2 or stream.width % 2
        stream.pix_fmt = "yuv444p" if is_odd and pixel_format == "yuv420p" else pixel_format
        stream.codec_context.time_base = tick
        if setup:
            setup(stream)
        # Converted as the stream says it is.
        colours = {"dst_colorspace": "ITU709"} if stream.codec_context.colorspace == 1 else {}
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgba" if kind in ALPHA_FORMATS else "rgb24"
            )
            frame = frame.reformat(format=stream.pix_fmt, dst_color_range=stream.codec_context.color_range, **colours)
            frame.pts, frame.time_base = index if times is None else round(times[index] / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    # As root, SVT-AV1 makes its caller a real-time thread. Later servers would inherit that, and starve the rest.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()


def make_audio(container_format="mp4"):
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def make_tiff(samples, *, bits=None, channels=1, white_is_zero=False):
    """One row of samples, of any type. Pillow saves only a few of them."""
    bits = bits or 8 * samples.itemsize
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[TiffImagePlugin.IMAGEWIDTH] = 8 * samples.nbytes // bits // channels
    tags[TiffImagePlugin.IMAGELENGTH] = 1
    tags[TiffImagePlugin.BITSPERSAMPLE] = (bits,) * channels
    tags[TiffImagePlugin.SAMPLESPERPIXEL] = channels
    tags[TiffImagePlugin.SAMPLEFORMAT] = {"u": 1, "i": 2, "f": 3}[samples.dtype.kind]
    tags[TiffImagePlugin.PHOTOMETRIC_INTERPRETATION] = 2 if channels == 3 else int(not white_is_zero)
    if channels == 2:
        tags[TiffImagePlugin.EXTRASAMPLES] = 1  # premultiplied alpha
    tags[TiffImagePlugin.STRIPOFFSETS] = 0  # from the end of the tags
    tags[TiffImagePlugin.STRIPBYTECOUNTS] = samples.nbytes
    file = io.BytesIO()
    tags.save(file)
    return file.getvalue() + samples.tobytes()


def make_image(pixels=None, *, width=64, height=48, seed=0, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(make_frames(1, width, height, seed)[0] if pixels is None else pixels).save(file, kind, **options)
    return file.getvalue()
