"""Models as Hugging Face publishes them: names on the Hub, tokenizers and chat templates."""
