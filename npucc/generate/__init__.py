"""Language and vision-language models that generate: their entry points, and running them."""
