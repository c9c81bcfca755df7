"""Speculative decoding: where drafts come from, and which are worth a step's time. No tensors."""
