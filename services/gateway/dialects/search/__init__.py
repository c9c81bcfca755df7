"""The wire formats of embeddings and reranking: those of OpenAI, Cohere, Jina and vLLM."""
