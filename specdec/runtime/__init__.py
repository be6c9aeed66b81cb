"""Running one model: its passes, pages, prefix cache, sampling and grammars."""
