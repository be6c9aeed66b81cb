"""From a chat to tokens and back: tokenizers, templates and generation defaults."""
