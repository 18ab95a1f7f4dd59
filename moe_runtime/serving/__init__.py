"""A thin OpenAI-compatible server: what is behind `moe-runtime serve`."""
