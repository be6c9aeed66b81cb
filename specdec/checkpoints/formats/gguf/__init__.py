"""llama.cpp's GGUF files.

Reading a file's header takes seconds, so it is done once: `header.py` writes it out as the small files of a
transformers checkpoint, with an index of the tensors. Everything but the weights is then read as usual.
"""
