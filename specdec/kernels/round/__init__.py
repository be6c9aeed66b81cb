"""The operators between a round's passes. They are scalar C++, compiled for the processor and for a GPU alike."""
