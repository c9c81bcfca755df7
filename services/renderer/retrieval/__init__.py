"""The prompts of embedding models and rerankers."""
