"""The video model families: their processors, prompts and vision towers."""
