"""All that knows Hugging Face Transformers: checkpoints, processors, chat and sampling."""
