"""What ingress runs in a video model's sandboxes: FFmpeg, Pillow, and all that needs torch or the model's processor."""

from specdec.protocol.media import Media, MediaLimits, MediaPrompt, MediaRequest
from specdec.sandbox import report
from specdec.text.chat import Chat


class MediaDecoder:
    def __init__(self, model: str, template: str | None = None) -> None:
        # Imported here, since they take seconds and ingress itself does without.
        from PIL import Image

        from specdec.text.tokenizer import ModelTokenizer
        from specdec.video.decoding import decode
        from specdec.video.prompt import PromptBuilder

        Image.MAX_IMAGE_PIXELS = None  # `MediaLimits` decides
        self._decode = decode
        self._prompts = PromptBuilder(model, ModelTokenizer(model, template))

    def decode(self, data: bytes | list[bytes], request: MediaRequest, limits: MediaLimits) -> Media:
        """Reports a clip's encoder inputs as they are made."""
        return self._decode(data, request, self._prompts.vision, limits, report)

    def build_prompt(self, chat: Chat, media: list[Media]) -> MediaPrompt:
        return self._prompts.build(chat, media)
