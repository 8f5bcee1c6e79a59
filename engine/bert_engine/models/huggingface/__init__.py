"""Our models to and from Hugging Face's folders."""
