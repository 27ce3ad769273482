"""How a model is loaded and called: backends, tasks, language models, ranks and tuning."""
