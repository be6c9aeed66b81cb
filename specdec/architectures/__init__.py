"""What a model is made of, as plain data, and how each family's config says it."""
