"""How each family of models writes its thoughts and its tool calls: to read them, and to enforce them."""
