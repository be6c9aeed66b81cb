"""The parts that layers are made of. Each loads its weights by a spec, and writes its calls into a `Program`."""
