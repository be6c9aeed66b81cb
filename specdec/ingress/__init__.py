"""What an ingress replica runs: all work whose size a client chooses, from a body to tokens and back to text."""
