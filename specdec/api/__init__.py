"""Requests, replies, their gRPC and OpenAI forms, and the clients."""
