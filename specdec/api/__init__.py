"""Requests, replies, their forms in each protocol, and the clients."""
